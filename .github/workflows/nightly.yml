name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: autokernel-nightly

jobs:
  optimize:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 150
    permissions:
      contents: write # push the branches
      pull-requests: write # open their pull requests
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # the data branch holds earlier nights
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install ".[models]"
      - name: Optimize, verify and publish
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          GITHUB_TOKEN: ${{ github.token }}
        # With exec, cancelling the job reaches the command, which then saves its work.
        run: exec "$RUNNER_TEMP/venv/bin/autokernel-ci" nightly --minutes 120 --device cuda
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: always()
        with:
          name: reports
          path: |
            .autokernel/reports
            .autokernel/sites/*/*/results.tsv
          include-hidden-files: true
          if-no-files-found: ignore
