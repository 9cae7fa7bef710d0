# Copy to .github/workflows/fp8gate.yml. The runner has a GPU, and fp8gate in your training environment.
#
# Judging a commit runs its code on your runner, and this file cannot keep forks off it: a pull request brings its own
# copy, and can drop the `if` below. Use a private repository whose forks may not run workflows, or require approval
# for all external contributors under Settings > Actions > General, and read their changes before you approve.
name: fp8gate

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

# A newer push to the same branch takes the place of a job that is still waiting.
concurrency:
  group: fp8gate-${{ github.ref }}

jobs:
  fp8gate:
    # Only spares you a pointless job for a fork's pull request, which gets no secrets.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux]
    timeout-minutes: 720
    env:
      # Outside the workspace, so that finished arms outlast the job.
      FP8GATE_HOME: /var/lib/fp8gate
      MLFLOW_TRACKING_URI: ${{ secrets.MLFLOW_TRACKING_URI }}
      PROFILE: ${{ github.ref_type == 'tag' && 'release' || 'commit' }}
    steps:
      - uses: actions/checkout@v4
        with:
          # Earlier flows are found by ancestry.
          fetch-depth: 0
          persist-credentials: false

      # Dependabot's pull requests get only Dependabot's secrets. Without the team's store, its failures would go unseen.
      - name: Require the store
        run: ': "${MLFLOW_TRACKING_URI:?is empty; add it to the secrets of this job}"'

      # A fail (1) or an inconclusive verdict (3) is left to the gate, which knows of waivers and other flows.
      - name: Judge
        run: |
          fp8gate run "profile=$PROFILE" --commit HEAD --once --json "$RUNNER_TEMP/run.json" || [[ $? == [13] ]]

      - name: Summarise
        if: ${{ !cancelled() }}
        run: |
          reports=$(jq -r '.reports // empty' "$RUNNER_TEMP/run.json")
          if [ -d "$reports" ]; then
            cp -r "$reports" "$RUNNER_TEMP/fp8gate"
            cat "$reports/summary.md" >> "$GITHUB_STEP_SUMMARY"
          fi

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: fp8gate
          path: ${{ runner.temp }}/fp8gate

      # To pin more, add --policy with a file on the runner. One in the repository could be loosened by the commit.
      - name: Gate
        run: fp8gate gate --profile "$PROFILE" --commit HEAD
