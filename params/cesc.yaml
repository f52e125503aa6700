# Cervical squamous cell carcinoma and endocervical adenocarcinoma.
extends: base/tcga.yaml
cancer_type: CESC
slides: ../data/cesc/slides.csv
slide_folder: ../data/cesc/slides
expression: ../data/cesc/expression.csv
