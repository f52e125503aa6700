# 259 TCGA colorectal patients as ready-cut tumour tiles (Kather et al. 2019), with the default method.
# docs/accuracy.md describes the data.
slides: ../../shared/data/crc_cohort/slides.csv
expression: ../../shared/data/tables/tcga_cd274_pancan.tsv
gene: CD274
threshold: tertile
cancer_type_groups: {CRC: [COAD, READ]}
immune:
  - ../../shared/data/tables/TCGA.Kallisto.fullIDs.cibersort.relative.tsv.gz
  - ../../shared/data/tables/tcga_leukocyte_fraction.tsv.gz
clinical:
  - ../../shared/data/tables/tcga_cdr.tsv.gz
  - ../../shared/data/tables/tcga_mutation_load.tsv.gz
cache: ../runs/cache
