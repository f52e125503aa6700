# Skin cutaneous melanoma.
# Most of its samples are metastases, which are used where a patient has no primary tumour.
extends: base/tcga.yaml
cancer_type: SKCM
slides: ../data/skcm/slides.csv
slide_folder: ../data/skcm/slides
expression: ../data/skcm/expression.csv
