# Create it from this folder: conda env create -f environment.yml
name: pdl1
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - pip:
      - -c requirements.lock
      - -e .
