# Stomach adenocarcinoma.
extends: base/tcga.yaml
cancer_type: STAD
slides: ../data/stad/slides.csv
slide_folder: ../data/stad/slides
expression: ../data/stad/expression.csv
