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
        target: [lint, test, test-slow, test-cluster]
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
      - if: matrix.target != 'test-cluster'
        run: make ${{ matrix.target }}
      # A hosted runner has cgroups v2, so this runs the control plane's tests and skips the images and the real node.
      - if: matrix.target == 'test-cluster'
        run: sudo env "PATH=$PATH" make test-cluster
