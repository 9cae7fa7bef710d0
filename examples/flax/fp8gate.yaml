engine:
  kind: command
  command: ["{python}", train.py, "--precision={precision}", "--flavour=${flavour}", "--seed={seed}", "--steps={steps}"]
  metric: val_loss
  metric_in_bf16: val_loss_bf16
  seconds: 1800

recipes: [delayed]
