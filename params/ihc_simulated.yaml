# TPS on 200 held-out simulated slides, against the score counted from their cells. See docs/tps.md.
# ResNet18 on downsampled patches replaces VGG16, so that this runs in minutes on one core.
name: Simulated IHC
simulate:
  patients: 0
  tps_annotated: 48
  tps_scored: 200
tps:
  backbone: timm/resnet18.tv_in1k
  trained_convolutions: 20
  patch_px: 64
  patches_per_class: 800
  micro_patches_per_class: 400
  epochs: 5
  batch_size: 64
  learning_rate: 0.01
  anneal: true
