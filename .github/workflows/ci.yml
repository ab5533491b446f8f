name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      # scripts/amd-tools.sh fetches hipRTC with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Install LLVM 22
        run: |
          curl -fsSL -o "$RUNNER_TEMP/llvm.asc" https://apt.llvm.org/llvm-snapshot.gpg.key
          sudo install -m 644 "$RUNNER_TEMP/llvm.asc" /etc/apt/trusted.gpg.d/llvm.asc
          echo "deb https://apt.llvm.org/noble/ llvm-toolchain-noble-22 main" |
            sudo tee /etc/apt/sources.list.d/llvm.list
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends clang-22 lld-22 llvm-22

      # Ubuntu's own copy is too old for sid, from which scripts/amd-tools.sh takes a hipRTC.
      - name: Fetch Debian's keys
        run: |
          curl -fsSL https://ftp-master.debian.org/keys/archive-key-13.asc | gpg --dearmor |
            sudo tee /usr/share/keyrings/debian-archive-keyring.gpg >/dev/null

      - name: Allow large tensors that stay untouched
        run: sudo sysctl vm.overcommit_memory=1

      - run: .ci/run
        env:
          # torch's CPU build. The CUDA build takes over 5 GB of the runner's 14, and its own NVRTC.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
          PIP_NO_CACHE_DIR: "1"
