name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      # The slow tier holds several environments with torch, which a hosted runner has no room for as it comes.
      - if: matrix.target == 'test-slow'
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: make ${{ matrix.target }}
