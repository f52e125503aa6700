# Rectum adenocarcinoma.
extends: base/tcga.yaml
cancer_type: READ
slides: ../data/read/slides.csv
slide_folder: ../data/read/slides
expression: ../data/read/expression.csv
