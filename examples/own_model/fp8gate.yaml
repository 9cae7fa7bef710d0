recipes: [blockwise]

model:
  _target_: my_project.Mixer
  width: 128
  context: 4

optimiser:
  _target_: torch.optim.AdamW
  lr: 1.0e-3

metrics:
  keywords:
    _target_: my_project.keyword_probability
    words: [return, import, self, class, while]
    direction: higher
    margin: 1.0
