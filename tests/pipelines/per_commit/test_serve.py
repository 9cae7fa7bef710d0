"""A day's use, with real Prefect and MLflow servers: commits arrive, flows start, the gate and `bisect` answer."""

import html
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import httpx
import pytest

pytestmark = pytest.mark.slow

SECRET = "s3cret-pass"
BRANCH = "=1+1\"'<i>&amp;"
SUBJECT = "--=<img src=x onerror=document.title='run'> \"quoted\" https://me:s3cret-pass@example.invalid/x"
NIGHTLY = f"0 {(time.gmtime().tm_hour + 12) % 24} * * *"
"""Half a day away, so that no nightly flow starts during the tests."""
LAYER = "=<script>document['title']='run'</script>\""
HOSTILE_LAYER = f"""
from helper import DGRAD_GAIN

_build = build


def build(width):
    model = _build(width)
    model[1].add_module({LAYER!r}, MyLinear(width, width, bias=False))
    return model
"""


@pytest.fixture(scope="module")
def day(new_project, mlflow_server):
    """Of the eight commits after `start`, the fifth is faulty. `serve` watches the fourth and fifth arrive."""
    project = new_project()
    project.environment["MLFLOW_TRACKING_URI"] = mlflow_server.url.replace("//", f"//me:{SECRET}@")
    project.git("checkout", "-q", "-b", BRANCH)
    project.commit_smallest()
    layers = (project.repo / "my_layers.py").read_text().replace("dy @ weight,", "DGRAD_GAIN * dy @ weight,")
    start = project.commit(**{"my_layers.py": layers + HOSTILE_LAYER, "helper.py": "DGRAD_GAIN = 1.0\n"})
    good = [project.commit(message=SUBJECT, notes=str(n)) for n in range(4)][-1]
    output = project.folder / "serve.txt"
    with output.open("w") as file:
        flags = ("--port=0", "--interval=0.5", f"--nightly={NIGHTLY}")
        serve = project.spawn("serve", "profile=smoke", *flags, stdout=file, stderr=file)

    def told(pattern):
        def look():
            assert serve.poll() is None, output.read_text()
            assert "Crashed" not in output.read_text()
            return re.search(pattern, output.read_text())

        return project.wait_for(look)

    url = told(r"at (http\S+/api)")[1]
    told(f"commit {good[:10]}: [A-Z]")
    faulty = project.commit(message=SUBJECT, **{"helper.py": "DGRAD_GAIN = 0.9\n"})
    (project.repo / "notes").write_text("work in progress")
    told(f"commit {faulty[:10]}: [A-Z]")

    def prefect(*arguments):
        environment = project.environment | {"PREFECT_API_URL": url, "PREFECT_HOME": str(project.folder / "prefect")}
        subprocess.run([sys.executable, "-m", "prefect", *arguments], env=environment, check=True)

    payload = json.dumps({"commit": good})
    prefect("event", "emit", "fp8gate.commit", "--resource-id", "fp8gate-repo", "--payload", payload)
    told("Already judged")
    prefect("deployment", "run", "fp8gate-repo/release", "--param", "commit=--output=x")
    told("Refused a request")
    with httpx.Client(base_url=url, trust_env=False, timeout=120) as api:
        records = {kind: api.post(f"/{kind}/filter").json() for kind in ("flow_runs", "deployments", "artifacts")}
    serve.send_signal(signal.SIGINT)
    code, left = serve.wait(300), project.left_behind()
    status = project.git("status", "--porcelain")
    last = [project.commit(notes=f"later {n}") for n in range(3)][-1]
    reports = {}
    for commit in (good, faulty):
        with project.here():
            from fp8gate.pipelines.tracking import history

            reports[commit] = json.loads(history.read_report(history.flow_named(commit, project.repo, None)))
    commits = {"start": start, "good": good, "faulty": faulty, "last": last}
    ending = {"code": code, "left": left, "status": status, "output": output.read_text()}
    return SimpleNamespace(project=project, reports=reports, **commits, **records, **ending)


def test_both_flows_start_by_themselves_and_the_gate_tells_them_apart(day):
    assert f"commit {day.good[:10]}: Passed" in day.output
    assert f"commit {day.faulty[:10]}: Failed" in day.output
    assert day.project.gate("--commit", day.good, "--policy", day.project.policy) == 0
    assert day.project.gate("--commit", day.faulty, "--policy", day.project.policy) == 1
    assert day.status == "M notes", "the working tree is left as it was"


def test_prefect_holds_the_deployments_and_no_commit_is_judged_twice(day):
    schedules = {each["name"]: [one["schedule"]["cron"] for one in each["schedules"]] for each in day.deployments}
    assert schedules == {"commit": [], "nightly": [NIGHTLY], "release": []}
    usage = subprocess.check_output([sys.executable, "-m", "fp8gate", "serve", "--help"], text=True)
    assert "(default: '0 2 * * *')" in " ".join(usage.split())
    requests = [each["state_name"] for each in day.flow_runs if each["deployment_id"] and not each["auto_scheduled"]]
    assert sorted(requests) == ["Crashed", "Failed", "Passed", "Passed"]
    others = [each for each in day.flow_runs if not each["deployment_id"]]
    assert all(each["parent_task_run_id"] for each in others), "a commit is one run, with its stages inside"
    assert sorted(each["name"] for each in others) == ["conformance"] * 2 + ["convergence"] * 2
    summaries = {each["data"].partition("\n")[0] for each in day.artifacts if each["type"] == "markdown"}
    assert summaries == {"## fp8gate: PASS", "## fp8gate: FAIL"}


def test_ctrl_c_ends_serve_and_all_that_it_started(day):
    assert (day.code, day.left) == (0, [])
    assert "Traceback" not in day.output


def test_a_change_to_a_helper_module_is_judged_afresh(day):
    assert day.reports[day.faulty]["reused"] == []
    assert day.reports[day.faulty]["setup"]["workload_digest"] != day.reports[day.good]["setup"]["workload_digest"]


def test_bisect_finds_the_fault_among_eight_commits_without_training(day):
    project = day.project
    assert project.git("rev-list", "--count", f"{day.start}..{day.last}") == "8"
    code, output, report = project.finish(project.spawn("bisect", day.start, day.last, "--json", project.report))
    assert (code, report["first_bad"]) == (1, day.faulty), output
    assert [step["stage"] for step in report["steps"]] == ["conformance"] * 5
    assert project.git("rev-parse", "HEAD") == day.last
    assert project.left_behind() == []


def test_no_credential_reaches_a_log_or_report(day, mlflow_server):
    assert SECRET not in day.output + json.dumps([day.flow_runs, day.artifacts])
    files = [file for top in (day.project.home, mlflow_server.folder) for file in top.rglob("*") if file.is_file()]
    assert {"report.html", "summary.md", "store.db"} <= {file.name for file in files}
    assert [file for file in files if SECRET.encode() in file.read_bytes()] == []


@pytest.mark.parametrize(("commit", "verdict"), [("good", "PASS"), ("faulty", "FAIL")])
def test_the_report_in_a_browser(day, page, commit, verdict):
    folder = day.project.home / "reports" / day.reports[getattr(day, commit)]["mlflow_run"]
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((folder / "report.html").as_uri())
    assert page.inner_text("h1") == f"fp8gate: {verdict}"
    assert SUBJECT.replace(f"me:{SECRET}", "***") in page.inner_text("header")
    assert verdict == "FAIL" or LAYER in page.text_content("body"), "the failure came before any layer was probed"
    assert page.locator("script, img").count() == 0
    assert page.title().startswith("fp8gate")
    assert requests == [page.url]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert all(chart.bounding_box()["height"] > 20 for chart in page.locator("svg").all())
    curves = page.locator("section", has=page.get_by_role("heading", name="Loss curves")).locator(".line")
    assert (curves.count() > 0) == (verdict == "PASS"), "the failure trained no arm"
    failures = ElementTree.parse(folder / "junit.xml").findall(".//failure")
    assert bool(failures) == (verdict == "FAIL")


def test_mlflows_compare_view_sets_the_pass_beside_the_failure(day, page, mlflow_server):
    runs = [day.reports[commit]["mlflow_run"] for commit in (day.good, day.faulty)]
    page.goto(f'{mlflow_server.url}/#/compare-runs?runs={json.dumps(runs)}&experiments=["1"]')
    page.get_by_text(f"FAIL smoke {day.faulty[:10]}").first.wait_for(state="attached")
    shown = page.text_content("body")
    assert f"PASS smoke {day.good[:10]}" in shown
    assert "tensorwise/convergence/parity" in shown
    assert SECRET not in shown


def test_a_flow_outlasts_its_tracking_server(day, mlflow_server):
    project = day.project
    project.environment["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    project.git("update-ref", f"refs/heads/-{BRANCH}", day.good)
    flow = project.start(f"--commit=-{BRANCH}", "train.steps=21", "stages=[convergence]")
    assert any(line.startswith("training") for line in flow.stderr)
    mlflow_server.stop()
    note = next(line for line in flow.stderr if "trying again" in line)
    assert len(list((project.home / "arms").glob("[!.]*"))) == 12, "the training went on meanwhile"
    mlflow_server.start()
    code, output, report = project.finish(flow)
    assert code == 0, output
    assert SECRET not in note + output
    assert html.escape(f" on -{BRANCH}") in Path(report["reports"], "report.html").read_text()
    with project.here():
        from fp8gate.pipelines.tracking import history
        from fp8gate.pipelines.tracking import tracker as tracking

        assert history.read_flow(report["mlflow_run"]).evidence.verdict == "pass"
        client = tracking.open_client()
        children = client.search_runs(["1"], f"tags.mlflow.parentRunId = '{report['mlflow_run']}'")
        assert [len(client.get_metric_history(each.info.run_id, "train/loss")) for each in children] == [21] * 6
