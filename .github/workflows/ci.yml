name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # As PINNED_RUST in .ci/tools.sh: the compiler of the committed instruction counts.
  RUSTUP_TOOLCHAIN: 1.94.0

defaults:
  run:
    shell: bash

jobs:
  x86-64:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: .ci/run

  arm:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    env:
      LINATTN_EXPECT_BACKEND: neon
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: cargo test --locked
      - run: cargo clippy --locked --workspace --all-targets -- -D warnings
      - run: .ci/long

  # The jobs above use Debian's tools. This one runs what needs only Rust.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-15-intel, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      # The fixtures must keep their bytes.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo test --locked --no-fail-fast

  # The program and the wheel for each system, kept as artifacts of the run. Nothing is published.
  packages:
    strategy:
      fail-fast: false
      matrix:
        # A Linux build needs the glibc that it was built with, or a later one, so these are the oldest runners.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, macos-15-intel, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Build the program and try it
        run: |
          cargo install --locked --path . --root installed --target-dir target
          installed/bin/linattn run
          installed/bin/linattn generate --prompt "And God said" --max-tokens 20
      # An artifact loses its files' mode bits, and an archive keeps them.
      - name: Pack the program
        run: |
          mkdir dist
          cp LICENSE-* installed/bin
          tar -czf "dist/linattn-$RUNNER_OS-$RUNNER_ARCH.tar.gz" -C installed/bin .
      - name: Build the wheel and try it
        run: |
          python -m pip install --constraint python/requirements.txt maturin
          maturin build --locked --release --out dist
          python -m pip install dist/*.whl
          python -c 'import linattn; assert linattn.load("models/kjv-bytes").generate("And", temperature=0)'
      - uses: actions/upload-artifact@v4
        with:
          name: linattn-${{ runner.os }}-${{ runner.arch }}
          path: dist
          if-no-files-found: error
