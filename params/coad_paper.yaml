# Colon adenocarcinoma with every value exactly as the MILTS paper gives it. docs/methods.md says why the other
# params files depart from its consistency weight.
extends: coad.yaml
threshold: tertile
tiling: {tile_um: 128, tile_px: 256}
milts:
  backbone: timm/resnet34.tv_in1k
  epochs: 30
  batch: 512
  learning_rate: 1.0e-2
  min_learning_rate: 1.0e-4
  cycles: 2
  consistency: 100
  consistency_ramp: 0
  ema: 0.99
  labelled_share: 0.35
  trim: true
