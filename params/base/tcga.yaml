# What the 20 cancer types share. `pdl1 fetch` fills data/. The threshold is the upper tertile;
# vary a study with, for example, `-p preparation ffpe -p threshold median`.
extends: milts.yaml
preparation: frozen
split: {train: 0.60, val: 0.15, test: 0.25}
immune:
  - ../../data/tables/TCGA.Kallisto.fullIDs.cibersort.relative.tsv
  - ../../data/tables/TCGA_all_leuk_estimate.masked.20170107.tsv
clinical:
  - ../../data/tables/TCGA-CDR-SupplementalTableS1.xlsx
  - ../../data/tables/mutation-load_updated.txt
fetch:
  sources: ../../data_manifests/table_sources.csv
