# Thyroid carcinoma.
extends: base/tcga.yaml
cancer_type: THCA
slides: ../data/thca/slides.csv
slide_folder: ../data/thca/slides
expression: ../data/thca/expression.csv
