# Tensor and sequence parallelism. Four ranks add FSDP2, and --pipeline makes two stages of each pair.
engine:
  kind: command
  ranks: 2
  command: ["{python}", -m, torch.distributed.run, "--nproc-per-node=${engine.ranks}", --rdzv-backend=c10d,
            "--rdzv-endpoint=127.0.0.1:0", --local-addr=127.0.0.1,
            train.py, "--precision={precision}", "--seed={seed}", "--steps={steps}"]
  seconds: 1800

recipes: [tensorwise]
