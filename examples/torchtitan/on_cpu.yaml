# The same trainer without a GPU: fp8gate run --config on_cpu.yaml
engine:
  kind: command
  command: ["{python}", -m, torch.distributed.run, --nproc-per-node=1, --rdzv-backend=c10d,
            "--rdzv-endpoint=127.0.0.1:0", --local-addr=127.0.0.1, on_cpu.py,
            --module=on_cpu, --config=tiny, --training.disable-cuda-graphs,
            "--precision={precision}", "--dump-folder={output}", "--debug.seed={seed}", "--training.steps={steps}",
            --validator.enable, "--validator.freq={steps}", --validator.steps=8,
            --metrics.log-freq=1, --metrics.enable-tensorboard]
  log: "{output}/tb"
  metric: validation_metrics/loss

recipes: [rowwise_with_gw_hp]
