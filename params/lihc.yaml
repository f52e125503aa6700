# Liver hepatocellular carcinoma.
extends: base/tcga.yaml
cancer_type: LIHC
slides: ../data/lihc/slides.csv
slide_folder: ../data/lihc/slides
expression: ../data/lihc/expression.csv
