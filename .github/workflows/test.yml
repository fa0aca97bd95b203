name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Take torch's CPU build
        run: |
          python -m pip install uv
          uv venv --seed
          uv pip install --torch-backend=cpu torch
      - run: python scripts/make.py test
      - run: python scripts/make.py test-processes
