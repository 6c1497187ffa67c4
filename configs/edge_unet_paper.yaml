# The recipe of the edge U-Net paper. --data is a folder that holds the sets whu and dfc2019.
# The paper gives no sizes, rates or lengths, so those are ours.
task: buildings
model: {name: unet}
bands: [colour, height, edges]
edge_model: {name: unet}
edge_bands: [colour]
train_edges: labelled # this leaks the answer
stages:
  - {name: pretrain, trains: edge_model, sets: {whu: 1}, steps: 40000}
  - {name: finetune, trains: edge_model, sets: {dfc2019: 1}, steps: 10000, learning_rate: 2e-4}
  - {name: footprints, trains: model, sets: {dfc2019: 1}, steps: 40000}
data:
  crop: 256
  ground: zero
train:
  batch: 8
  learning_rate: 1e-3
  warmup: 500
  checkpoint_every: 1000
  validate_every: 1000
  validation_batches: 64
