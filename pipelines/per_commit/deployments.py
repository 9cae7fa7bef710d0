"""The Prefect deployments of `fp8gate serve`. Their flow runs are requests, which `dispatch` answers."""

from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.events import DeploymentEventTrigger

from fp8gate.validation.errors import CannotJudge

DEPLOYMENTS = {
    "commit": "Each new head of the watched branch. A queued commit is dropped when a later one contains it.",
    "nightly": "The head of the watched branch, on a schedule.",
    "release": "A commit or tag, on request.",
}
PARAMETERS = {
    "type": "object",
    # `prefect deployment run` reads a hash of digits alone as a number.
    "properties": {"commit": {"title": "commit", "anyOf": [{"type": "string"}, {"type": "integer"}], "position": 0}},
    "additionalProperties": False,
}
"""A request chooses a commit and nothing else: a setting can name code to run."""


def schedule_of(cron: str) -> CronSchedule:
    try:
        return CronSchedule(cron=cron)
    except ValueError as error:
        raise CannotJudge(f"--nightly {cron!r} is not a cron line, such as '0 2 * * *', or `never`") from error


def deploy(client: SyncPrefectClient, name: str, branch: str, nightly: CronSchedule | None) -> dict[UUID, str]:
    """Create or update the deployments of the flow `name`, each with its event. Returns their kinds by ID."""
    flow, kinds = client.create_flow_from_name(name), {}
    for kind, description in DEPLOYMENTS.items():
        deployment = client.create_deployment(
            flow,
            kind,
            description=description,
            schedules=[DeploymentScheduleCreate(schedule=nightly)] if nightly and kind == "nightly" else [],
            parameters={"commit": branch},
            parameter_openapi_schema=PARAMETERS,
            enforce_parameter_schema=True,
        )
        trigger = DeploymentEventTrigger(
            name=f"{name}/{kind}",
            expect={f"fp8gate.{kind}"},
            match={"prefect.resource.id": name},
            parameters={"commit": "{{ event.payload.commit | default('') }}"},
        )
        trigger.set_deployment_id(deployment)
        client.delete_resource_owned_automations(f"prefect.deployment.{deployment}")
        client.create_automation(trigger.as_automation())
        kinds[deployment] = kind
    return kinds
