# The two-stage U-Net, narrow enough for a CPU, trained on predicted edges.
# --data is a folder that holds the set potsdam. benchmarks/paper_buildings.py varies this config.
task: buildings
model: {name: unet, widths: [16, 32, 48, 64]}
bands: [colour, height, edges]
edge_model: {name: unet, widths: [16, 32, 48]}
edge_bands: [colour, height]
train_edges: predicted
stages:
  - {name: edges, trains: edge_model, sets: {potsdam: 1}, steps: 500}
  - {name: footprints, trains: model, sets: {potsdam: 1}}
data:
  crop: 80
  ground: zero
  height_range: 255 # these heights are 8-bit steps, not metres
  warp: 0.3
  jitter: 0.15
  drop_edges: 0.8
train:
  steps: 1600
  batch: 6
  optimizer: muon
  learning_rate: 1e-2
  warmup: 20
  weight_decay: 0.02
  clip: 2
  validate_every: 1600 # one odd hall dominates the validation strip, so choose no checkpoint by it
  validation_batches: 16
