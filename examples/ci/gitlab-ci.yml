# Copy to .gitlab-ci.yml. The runner has a GPU, and fp8gate in your training environment.
# Set MLFLOW_TRACKING_URI as a masked variable of the project. Clear "Protect variable", which is on by default:
# merge requests and unprotected tags would not get it.
#
# Judging a commit runs its code on your runner, and this file cannot keep forks off it: a fork's pipeline uses the
# fork's copy. Make the runner a project runner, locked to this project, and run a fork's merge request in this project
# only after reading its changes.
fp8gate:
  tags: [gpu]
  # One GPU takes one job.
  resource_group: gpu
  timeout: 12h
  variables:
    # Outside the workspace, so that finished arms outlast the job.
    FP8GATE_HOME: /var/lib/fp8gate
    # Earlier flows are found by ancestry.
    GIT_DEPTH: "0"
    PROFILE: commit
  rules:
    - if: $CI_COMMIT_TAG
      variables:
        PROFILE: release
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
    - if: $CI_PIPELINE_SOURCE == "merge_request_event" && $CI_MERGE_REQUEST_SOURCE_PROJECT_ID == $CI_PROJECT_ID
  script:
    # Without the team's store, its failures would go unseen.
    - ': "${MLFLOW_TRACKING_URI:?is empty; is the variable protected?}"'
    # A fail (1) or an inconclusive verdict (3) is left to the gate, which knows of waivers and other flows.
    - fp8gate run "profile=$PROFILE" --commit HEAD --once --json fp8gate-run.json || [[ $? == [13] ]]
    # To pin more, add --policy with a file on the runner. One in the repository could be loosened by the commit.
    - fp8gate gate --profile "$PROFILE" --commit HEAD
  after_script:
    - reports=$(jq -r '.reports // empty' fp8gate-run.json)
    - if [ -d "$reports" ]; then cp -r "$reports" fp8gate-reports; fi
  artifacts:
    when: always
    paths: [fp8gate-reports/]
    reports:
      junit: fp8gate-reports/junit.xml
