# Testicular germ cell tumours.
extends: base/tcga.yaml
cancer_type: TGCT
slides: ../data/tgct/slides.csv
slide_folder: ../data/tgct/slides
expression: ../data/tgct/expression.csv
