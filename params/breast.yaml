# The breast study: PD-L1 IHC status from H&E, with frozen CTransPath features and three MIL methods.
# Its cohorts are not public. Copy data_manifests/templates/breast_slides.csv to the two tables below and fill it in.
slides: ../data/breast/slides.csv
label_column: pdl1_score
positive: ">= 1"
split: {train: 0.6, val: 0.2, test: 0.2}
method: transmil
tiling: {tile_um: 256, tile_px: 512, tissue: rgb_canny, biopsy_mm2: 40, biopsy_overlap: 0.5}
mil:
  encoder: ctranspath
  z_score: true
  baselines: [clam, attention_mil]
  repeats: 3
  epochs: 30
  patience: 30
  batch: 8
  milestones: [15, 25]
  max_tiles: 12000
  balance: true
  attention_mil: {learning_rate: 5.0e-4, weight_decay: 1.0e-2}
  clam: {learning_rate: 2.0e-4, weight_decay: 1.0e-4}
  transmil: {learning_rate: 5.0e-4, weight_decay: 1.0e-5}
  transmil_optimiser: adam
evaluation:
  subgroups: [specimen, subtype]
external:
  - name: External centre
    slides: ../data/breast/external_slides.csv
  # `pdl1 fetch params/tnbc.yaml` writes these tables.
  - name: TCGA-TNBC
    cancer_type: TNBC
    preparation: ffpe
    slides: ../data/tnbc/slides.csv
    slide_folder: ../data/tnbc/slides
    expression: ../data/tnbc/expression.csv
    patient_tables: ../data/tables/nationwidechildrens.org_clinical_patient_brca.txt
    threshold: quartile
