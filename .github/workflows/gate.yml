# Fails a pull request that slows a workload down. Make "autokernel gate" the required check.
# Add no path filter: a required check that never starts blocks the merge.
name: autokernel gate

on:
  pull_request:
    # Any label starts a whole run, since a run that skipped the work would count as a pass.
    types: [opened, synchronize, reopened, labeled, unlabeled]
  merge_group:

permissions: {}

concurrency:
  group: autokernel-gate-${{ github.event.pull_request.number || github.ref }}
  cancel-in-progress: true

env:
  DEVICE: "cuda"
  MINUTES: "60" # at most; the gate stops as soon as it is sure
  # A pull request is checked out merged into its base, which is then the first parent.
  BASE: ${{ github.event.merge_group.base_sha || 'HEAD^1' }}

defaults:
  run:
    shell: bash
    working-directory: "."

jobs:
  changes:
    name: read the changes
    if: ${{ !github.event.pull_request.merged }} # a label starts a run after the merge too
    runs-on: "ubuntu-latest"
    timeout-minutes: 15
    permissions:
      contents: read
    outputs:
      needed: ${{ steps.paths.outputs.needed }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] from the commit checked out
        with:
          install: light
          python: ${{ vars.AUTOKERNEL_PYTHON }}
      - name: Can they change a workload's speed?
        id: paths
        run: exec autokernel-ci gate --base "$BASE" --needed

  # A fork can edit this file, so no `if:` here could keep its code off your runner.
  # The setting that requires approval for outside contributors' runs does.
  measure:
    name: measure (${{ matrix.runner }})
    needs: changes
    if: needs.changes.outputs.needed == 'true'
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(vars.AUTOKERNEL_RUNNERS || '["gpu"]') }}
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    timeout-minutes: 90
    permissions:
      contents: read
      pull-requests: read # for the label accept-slowdown, which a merge queue's event leaves out
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] from the commit checked out
        with:
          install: full
          requirements: "transformers>=5.17"
          python: ${{ vars.AUTOKERNEL_PYTHON }}
      - name: Time the base and the head in turns
        env:
          LABEL: ${{ matrix.runner }}
          GITHUB_TOKEN: ${{ github.token }}
        run: >-
          exec autokernel-ci gate --base "$BASE" --minutes "$MINUTES"
          --device "$DEVICE" --out "$RUNNER_TEMP/out/$LABEL"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: gate-${{ matrix.runner }}
          path: ${{ runner.temp }}/out
          if-no-files-found: ignore
          overwrite: true

  # The only job that can write. It checks out the base, so nothing of the pull request runs here.
  # Forks and Dependabot get a read-only token: their result is in the summary of `measure`.
  comment:
    name: comment
    needs: measure
    if: >-
      !cancelled() && needs.measure.result != 'skipped'
      && github.event.pull_request.head.repo.full_name == github.repository
      && github.event.pull_request.user.login != 'dependabot[bot]'
    runs-on: "ubuntu-latest"
    timeout-minutes: 15
    permissions:
      contents: read
      pull-requests: write # to post the comment, and edit it later
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.pull_request.base.ref }}
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: "gate-*"
          path: ${{ runner.temp }}/in
          merge-multiple: true
      - name: Is there a result, and is the base set up yet?
        id: ready
        working-directory: .
        run: |
          if [[ -d $RUNNER_TEMP/in && -f ./action.yml ]]; then
            echo "ready=true" >> "$GITHUB_OUTPUT"
          fi
      - uses: ./ # zizmor: ignore[self-repository] from the commit checked out
        if: steps.ready.outputs.ready
        with:
          install: light
          python: ${{ vars.AUTOKERNEL_PYTHON }}
      - name: Post the result
        if: steps.ready.outputs.ready
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: exec autokernel-ci gate --comment "$RUNNER_TEMP/in"

  # GitHub counts a skipped job as a pass, so this one runs until the merge, and passes in two cases only.
  verdict:
    name: autokernel gate
    needs: [changes, measure]
    if: always() && !github.event.pull_request.merged
    runs-on: "ubuntu-latest"
    timeout-minutes: 5
    steps:
      - name: Pass only what was measured, or needs no measurement
        working-directory: .
        env:
          CHANGES: ${{ needs.changes.result }}
          NEEDED: ${{ needs.changes.outputs.needed }}
          MEASURE: ${{ needs.measure.result }}
        run: |
          case "$CHANGES $NEEDED $MEASURE" in
            "success true success") echo "The measurement passed." ;;
            "success false skipped") echo "No changed file can affect a workload." ;;
            *)
              echo "::error::The gate did not pass. Reading the changes: $CHANGES. Measuring: $MEASURE."
              exit 1
              ;;
          esac
