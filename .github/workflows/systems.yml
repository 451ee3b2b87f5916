# For a fork on GitHub. It has never been run, so expect Windows and macOS to find faults.
name: systems

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    env:
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Install the package without extras
        run: python -m pip install --constraint constraints.txt .
      - name: Run the demo outside the checkout, and a study with two jobs
        shell: bash
        run: |
          fedlens init "$RUNNER_TEMP/study"
          cd "$RUNNER_TEMP/study"
          fedlens all
          fedlens evaluate
          fedlens ablations --study strategy --jobs 2 --set train.rounds=2
      - name: Install the checkout with the tests' tools
        run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - name: Run the quick tests
        run: python -m pytest -n auto -m "not (install or slow or deployment or export or release)"
