# A small DSRFB that trains in about seven minutes on one core.
task: terrain
model: {name: dsrfb, features: 24, units: 6, steps: 3, zero_init: true}
centre: local
loss: l1
data:
  crop: 96
  ratio: [7.5, 8.5]
  sampling: {area: 1}
train:
  steps: 1200
  batch: 4
  optimizer: muon
  learning_rate: 3e-3
  warmup: 30
  clip: 5
card:
  description: A small DSRFB for cell averages at about 8 times.
  limits: Trained on one sampling and one ratio. On other DEMs it can be worse than cubic.
