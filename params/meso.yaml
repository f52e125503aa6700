# Mesothelioma.
extends: base/tcga.yaml
cancer_type: MESO
slides: ../data/meso/slides.csv
slide_folder: ../data/meso/slides
expression: ../data/meso/expression.csv
