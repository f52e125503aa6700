# Triple-negative breast carcinoma: the TCGA-BRCA patients who are negative for ER, PR and HER2.
extends: base/tcga.yaml
cancer_type: TNBC
slides: ../data/tnbc/slides.csv
slide_folder: ../data/tnbc/slides
expression: ../data/tnbc/expression.csv
patient_tables: ../data/tables/nationwidechildrens.org_clinical_patient_brca.txt
