# Adrenocortical carcinoma.
extends: base/tcga.yaml
cancer_type: ACC
slides: ../data/acc/slides.csv
slide_folder: ../data/acc/slides
expression: ../data/acc/expression.csv
