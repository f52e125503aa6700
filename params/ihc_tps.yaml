# Tumour proportion score from PD-L1 IHC slides, with the dual-scale paper's settings. See docs/tps.md.
# Copy this file beside your slide table, then: pdl1 run ihc_tps.yaml --only 11
name: PD-L1 TPS
tps:
  slides: ihc_slides.csv  # slide_id, patient_id, path; optional annotations, tps, split, mpp
  # patches: patches      # ready-cut patches as CLASS/PATIENT/image, beside or instead of annotations
  # classes: {Positive tumour: TP, Negative tumour: TN, Immune: IP, Stroma: OT, Artefact: ignore}
  backbone: timm/vgg16.tv_in1k
  trained_convolutions: 5  # the last seven layers, two of which are pooling
  patch_um: 64
  patch_px: 128
  patches_per_class: 5400
  micro_patches_per_class: 400
  batch_size: 256
  learning_rate: 0.001  # with momentum 0.9, the step of the paper's plain SGD at 0.01
  # The paper does not state these three.
  epochs: 30
  dense_units: 256
  dropout: 0.5
