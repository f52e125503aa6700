# Bladder urothelial carcinoma.
extends: base/tcga.yaml
cancer_type: BLCA
slides: ../data/blca/slides.csv
slide_folder: ../data/blca/slides
expression: ../data/blca/expression.csv
