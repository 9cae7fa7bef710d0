recipes: [tensorwise]

model:
  _target_: diffusion.Denoiser
  width: 128
  depth: 2

data:
  _target_: diffusion.pictures
  count: 4096
  held_out: 256

loss:
  _target_: diffusion.noise_loss

train:
  batch_size: 16
  learning_rate: 3.0e-4
