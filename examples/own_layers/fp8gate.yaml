recipes: [tensorwise]

model:
  _target_: my_layers.build
  width: 128

own_layers:
  classes: [my_layers.MyLinear]
  switch: my_layers.use_fp8
