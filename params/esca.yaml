# Oesophageal carcinoma.
extends: base/tcga.yaml
cancer_type: ESCA
slides: ../data/esca/slides.csv
slide_folder: ../data/esca/slides
expression: ../data/esca/expression.csv
