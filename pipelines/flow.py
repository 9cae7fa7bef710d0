"""The Prefect flow, which runs the stages in order."""

from uuid import UUID

from prefect import flow
from prefect.runtime import flow_run

from fp8gate.pipelines.tasks import SESSION
from fp8gate.stages.protocol import open_stage
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.stage_names import ALL_STAGES


@flow(name="fp8gate", flow_run_name="{label}", persist_result=False)
def validate(label: str) -> tuple[Report, UUID]:
    session = SESSION.get()
    stages = {name: open_stage(name) for name in ALL_STAGES if name in session.config.stages}
    session.expect(each for stage in stages.values() for each in stage.expected(session))
    findings: list[Finding] = []
    try:
        for name, stage in stages.items():
            found = stage.judge(session, findings)
            judged = {each.subject for each in found if each.stage == name}
            message = f"{name} was not judged, after an earlier failure or error"
            missing = [each for each in stage.subjects(session.config) if each not in judged]
            findings += found + [Finding(name, "stage", each, Status.SKIPPED, message) for each in missing]
    except BaseException:
        # Prefect waits for its task threads, and they wait for the workers.
        session.workers.close()
        raise
    return Report(findings, session.errors), UUID(str(flow_run.id))
