# Kidney renal papillary cell carcinoma.
extends: base/tcga.yaml
cancer_type: KIRP
slides: ../data/kirp/slides.csv
slide_folder: ../data/kirp/slides
expression: ../data/kirp/expression.csv
