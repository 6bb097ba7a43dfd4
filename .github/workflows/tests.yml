name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2025] # macos-15 is Apple silicon.
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: runner.os == 'Linux'
        run: python3 start.py test
        env:
          LABKIT_CPU_TORCH: "1"
      # Only the quick and portable tests run here, so there is time for the slow ones among them.
      - if: runner.os != 'Linux'
        run: python start.py test --full
