name: tests

on:
  push:
    branches: [main]
  pull_request:
  merge_group:

permissions: {}

concurrency:
  group: tests-${{ github.event.pull_request.number || github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    name: tests
    runs-on: ubuntu-24.04 # its conda installs act, actionlint and nvcc
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.12"
      - name: Let the sandbox make user namespaces on this single-use machine
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - name: Lint and test
        run: exec .ci/run
      - name: Run the slow tests
        run: exec make test-slow

  # The ends of the range in pyproject.toml, each with the Triton that its CUDA builds bring or a later one.
  supported:
    name: tests (${{ matrix.torch }})
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "torch==2.11.*", triton: "triton==3.6.*", python: "3.11" }
          - { torch: "torch==2.14.*", triton: "triton", python: "3.12" }
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    permissions:
      contents: read
    env:
      TORCH: ${{ matrix.torch }}
      TRITON: ${{ matrix.triton }}
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # PyPI's build brings gigabytes of CUDA
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: ${{ matrix.python }}
      - name: Install the sandbox, and let it make user namespaces on this single-use machine
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq bubblewrap
          sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - name: Run all the tests
        run: exec make test test-slow
