name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      # Debian 12. The oldest Rust that the crates support comes from conda-forge.
      image: rust:1.95-bookworm
      # The fault tests make network namespaces.
      options: --privileged
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - name: Prepare the container
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          apt-get update -qq
          apt-get install -qq python3-pip python3-venv
          rustup component add clippy rustfmt
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
