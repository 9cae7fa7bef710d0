"""The Prefect deployments of `fp8gate serve`. Their runs are started by `dispatcher`, or by a work pool's workers."""

from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import ObjectNotFound

from fp8gate.pipelines.per_commit.served_flow import ENTRY_POINT, environment_for
from fp8gate.pipelines.runtime.home import home
from fp8gate.pipelines.target import Arguments
from fp8gate.validation.credentials import redact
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


def deploy(
    client: SyncPrefectClient,
    name: str,
    branch: str,
    nightly: CronSchedule | None,
    arguments: Arguments,
    work_pool: str | None = None,
) -> dict[UUID, str]:
    """Create or update the deployments of the flow `name`, each with its event. Returns their kinds by ID."""
    if work_pool:
        _require_fit_for(client, work_pool, arguments)
    flow, kinds = client.create_flow_from_name(name), {}
    for kind, description in DEPLOYMENTS.items():
        deployment = client.create_deployment(
            flow,
            kind,
            description=description,
            entrypoint=ENTRY_POINT,
            work_pool_name=work_pool,
            job_variables={"env": environment_for(kind, branch, arguments) | _home()} if work_pool else {},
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


def _home() -> dict[str, str]:
    """A worker runs each flow in a temporary folder, where the default home would be lost."""
    return {"FP8GATE_HOME": str(home())}


def _require_fit_for(client: SyncPrefectClient, work_pool: str, arguments: Arguments) -> None:
    if any(redact(each) != each for each in arguments.overrides):
        raise CannotJudge("with --work-pool, Prefect stores the settings; give credentials in the workers' environment")
    try:
        client.read_work_pool(work_pool)
    except ObjectNotFound:
        raise CannotJudge(f"Prefect has no work pool {work_pool!r}; make it with `prefect work-pool create`") from None
