# Every notebook on a simulated cohort. Tiles, networks and schedules are reduced to suit a laptop.
simulate:
  patients: 100
  tiles: 40
  external_patients: 20
  ihc_pairs: 3
  tps_annotated: 24
  tps_scored: 30
  tps_patches: 160
split: {train: 0.6, val: 0.15, test: 0.25}
method: milts
tiling: {tile_px: 64}
milts:
  backbone: timm/resnet18.tv_in1k
  epochs: 4
  batch: 64
  learning_rate: 0.002  # the paper gives 0.01 for batches of 512
  aggregator_epochs: 10
  patience: 3
mil:
  encoder: timm/resnet18.tv_in1k
  epochs: 12
  patience: 4
tps:
  backbone: timm/resnet18.tv_in1k
  trained_convolutions: 20
  patch_px: 64
  patches_per_class: 500
  micro_patches_per_class: 200
  epochs: 4
  batch_size: 32
  learning_rate: 0.01
  anneal: true
