# Ovarian serous cystadenocarcinoma.
extends: base/tcga.yaml
cancer_type: OV
slides: ../data/ov/slides.csv
slide_folder: ../data/ov/slides
expression: ../data/ov/expression.csv
