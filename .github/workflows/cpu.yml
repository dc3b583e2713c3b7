name: Without a GPU

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: pyproject.toml
      - run: bash .ci/run

  workflows:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install the linters
        run: |
          "$CONDA/bin/conda" create --yes --prefix "$RUNNER_TEMP/linters" --override-channels --channel conda-forge \
            actionlint shellcheck
          echo "$RUNNER_TEMP/linters/bin" >> "$GITHUB_PATH"
      - run: make lint-workflows
