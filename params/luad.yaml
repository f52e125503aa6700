# Lung adenocarcinoma.
extends: base/tcga.yaml
cancer_type: LUAD
slides: ../data/luad/slides.csv
slide_folder: ../data/luad/slides
expression: ../data/luad/expression.csv
