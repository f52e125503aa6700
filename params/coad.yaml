# Colon adenocarcinoma.
extends: base/tcga.yaml
cancer_type: COAD
slides: ../data/coad/slides.csv
slide_folder: ../data/coad/slides
expression: ../data/coad/expression.csv
