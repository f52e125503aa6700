# Uterine corpus endometrial carcinoma.
extends: base/tcga.yaml
cancer_type: UCEC
slides: ../data/ucec/slides.csv
slide_folder: ../data/ucec/slides
expression: ../data/ucec/expression.csv
