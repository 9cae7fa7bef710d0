# For torchtitan 0.3.0, the last release with FP8 for Hopper. Name your own model, tokenizer and data.
profile: commit

engine:
  kind: command
  ranks: 8
  # A CUDA graph's replay runs no Python, so attach could not look at a step.
  command: [torchrun, --nproc-per-node=8, --rdzv-backend=c10d, "--rdzv-endpoint=127.0.0.1:0", train.py,
            --module=llama3, --config=llama3_8b, --hf-assets-path=assets/tokenizer, --training.disable-cuda-graphs,
            "--precision={precision}", "--dump-folder={output}", "--debug.seed={seed}", "--training.steps={steps}",
            --validator.enable, "--validator.freq={steps}", --validator.steps=50,
            --metrics.log-freq=1, --metrics.enable-tensorboard]
  log: "{output}/tb"
  metric: validation_metrics/loss

recipes: [rowwise, rowwise_with_gw_hp]
