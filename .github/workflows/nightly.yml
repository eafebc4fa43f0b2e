# Looks for faster kernels each night, and opens a pull request for each gain.
# Only `publish` can write to the repository, and it runs no kernel and no model.
name: autokernel nightly

on:
  schedule:
    - cron: "17 2 * * *" # UTC. GitHub drops most runs at minute 0.
  workflow_dispatch:
    inputs:
      accept-baseline:
        description: Propose tonight's figures as the accepted ones
        type: boolean
        default: false

permissions: {}

concurrency:
  group: autokernel-nightly

env:
  DEVICE: "cuda"
  SEARCH_MINUTES: "120" # in all, for each type of GPU
  VERIFY_MINUTES: "30"

defaults:
  run:
    shell: bash
    working-directory: "."

# Commands start with `exec`, so that cancelling reaches them and they save their work.
# A job that is run again overwrites its artifact. Results carry the attempt that planned
# them, so that those of an earlier plan are never mixed in.
jobs:
  plan:
    name: plan (${{ matrix.runner }})
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(vars.AUTOKERNEL_RUNNERS || '["gpu"]') }}
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    timeout-minutes: 90
    permissions:
      contents: read
      pull-requests: read # to spend no time on a site whose pull request was closed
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
      - name: Profile, and share out the sites
        env:
          LABEL: ${{ matrix.runner }}
          GITHUB_TOKEN: ${{ github.token }}
          AUTOKERNEL_HAS_KEY: ${{ secrets.ANTHROPIC_API_KEY != '' }} # Claude can work on more sites
        run: >-
          exec autokernel-ci fleet plan --runner "$LABEL" --minutes "$SEARCH_MINUTES"
          --device "$DEVICE" --out "$RUNNER_TEMP/out"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: plan-${{ matrix.runner }}
          path: ${{ runner.temp }}/out
          if-no-files-found: ignore
          overwrite: true

  matrix:
    name: matrix
    needs: plan
    if: ${{ !cancelled() }} # one type of GPU that fails does not stop the others
    runs-on: "ubuntu-latest"
    timeout-minutes: 15
    permissions:
      contents: read
    outputs:
      optimize: ${{ steps.list.outputs.optimize }}
      verify: ${{ steps.list.outputs.verify }}
      attempt: ${{ steps.attempt.outputs.number }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] from the commit checked out
        with:
          install: light
          python: ${{ vars.AUTOKERNEL_PYTHON }}
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: "plan-*"
          path: ${{ runner.temp }}/in
          merge-multiple: true
      - name: Read the plans
        id: list
        run: exec autokernel-ci fleet matrix "$RUNNER_TEMP/in"
      - name: Note the attempt
        id: attempt
        run: echo "number=$GITHUB_RUN_ATTEMPT" >> "$GITHUB_OUTPUT"

  optimize:
    name: optimize (${{ matrix.name }})
    needs: matrix
    if: ${{ !cancelled() && needs.matrix.result == 'success' && needs.matrix.outputs.optimize != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.matrix.outputs.optimize || '[]') }}
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    timeout-minutes: ${{ matrix.timeout }}
    permissions:
      contents: read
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
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: "plan-*"
          path: ${{ runner.temp }}/in
          merge-multiple: true
      - name: Search, one site on each card
        env:
          LABEL: ${{ matrix.runner }}
          JOB: ${{ matrix.job }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
        run: >-
          exec autokernel-ci fleet optimize "$RUNNER_TEMP/in" --runner "$LABEL" --job "$JOB"
          --device "$DEVICE" --out "$RUNNER_TEMP/out"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: always()
        with:
          name: turns-${{ needs.matrix.outputs.attempt }}-${{ matrix.runner }}-${{ matrix.job }}
          path: ${{ runner.temp }}/out
          if-no-files-found: ignore
          overwrite: true

  verify:
    name: verify (${{ matrix.runner }})
    needs: [matrix, optimize]
    # With whatever arrived: a lost job loses only its own sites.
    if: ${{ !cancelled() && needs.matrix.result == 'success' && needs.matrix.outputs.verify != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(needs.matrix.outputs.verify || '[]') }}
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    timeout-minutes: 90
    permissions:
      contents: read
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
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: "{plan-${{ matrix.runner }},turns-${{ needs.matrix.outputs.attempt }}-${{ matrix.runner }}-*}"
          path: ${{ runner.temp }}/in
          merge-multiple: true
      - name: Measure the winners in the whole model
        env:
          LABEL: ${{ matrix.runner }}
          ACCEPT: ${{ inputs.accept-baseline && 'yes' || '' }}
        run: >-
          exec autokernel-ci fleet verify "$RUNNER_TEMP/in" --runner "$LABEL" --minutes "$VERIFY_MINUTES"
          --device "$DEVICE" --out "$RUNNER_TEMP/out" ${ACCEPT:+--accept-baseline}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: night-${{ needs.matrix.outputs.attempt }}-${{ matrix.runner }}
          path: ${{ runner.temp }}/out
          if-no-files-found: ignore
          overwrite: true

  publish:
    name: publish
    needs: [matrix, verify]
    if: ${{ !cancelled() && needs.matrix.result == 'success' }}
    runs-on: "ubuntu-latest"
    timeout-minutes: 30
    permissions:
      contents: write # to push the branches, the data branch among them
      pull-requests: write # to open and update their pull requests
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] from the commit checked out
        with:
          install: light
          python: ${{ vars.AUTOKERNEL_PYTHON }}
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: "{plan-*,turns-${{ needs.matrix.outputs.attempt }}-*,night-${{ needs.matrix.outputs.attempt }}-*}"
          path: ${{ runner.temp }}/in
          merge-multiple: true
      # Optional. The checks of an App's pull requests start without waiting for approval.
      - uses: actions/create-github-app-token@1b10c78c7865c340bc4f6099eb2f838309f1e8c3 # v3.1.1
        id: app
        if: vars.AUTOKERNEL_APP_CLIENT_ID != ''
        with:
          client-id: ${{ vars.AUTOKERNEL_APP_CLIENT_ID }}
          private-key: ${{ secrets.AUTOKERNEL_APP_KEY }}
          permission-contents: write
          permission-pull-requests: write
      - name: Push the branches and open the pull requests
        env:
          GITHUB_TOKEN: ${{ steps.app.outputs.token || github.token }}
        run: exec autokernel-ci publish --from "$RUNNER_TEMP/in"
      - name: Draw the dashboard
        if: ${{ !cancelled() }}
        run: exec autokernel-ci report --out "$RUNNER_TEMP/dashboard"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: dashboard
          path: ${{ runner.temp }}/dashboard
          if-no-files-found: ignore
          overwrite: true
