engine:
  kind: command
  command: ["{python}", train.py, "--precision={precision}", "--seed={seed}", "--steps={steps}",
            "--warmup={warmup}", "--output={output}"]
  save: ["--save-at={forks}", "--save-to={trunk}"]
  resume: ["--resume={trunk}/{fork}"]
  log: "{output}/trainer_state.json"
  seconds: 1800

recipes: [tensorwise]
