# Head and neck squamous cell carcinoma.
extends: base/tcga.yaml
cancer_type: HNSC
slides: ../data/hnsc/slides.csv
slide_folder: ../data/hnsc/slides
expression: ../data/hnsc/expression.csv
