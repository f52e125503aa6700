# Prostate adenocarcinoma.
extends: base/tcga.yaml
cancer_type: PRAD
slides: ../data/prad/slides.csv
slide_folder: ../data/prad/slides
expression: ../data/prad/expression.csv
