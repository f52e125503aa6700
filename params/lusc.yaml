# Lung squamous cell carcinoma.
extends: base/tcga.yaml
cancer_type: LUSC
slides: ../data/lusc/slides.csv
slide_folder: ../data/lusc/slides
expression: ../data/lusc/expression.csv
