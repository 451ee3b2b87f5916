# conda env create -f environment.yml && conda activate fedlens && make
name: fedlens
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - make
  - pip
  # The libraries come from PyPI, at the versions that the tests ran with.
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
