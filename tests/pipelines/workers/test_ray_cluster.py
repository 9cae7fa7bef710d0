"""Flows on a real Ray cluster of two nodes on loopback."""

import secrets
import tempfile
from pathlib import Path

import pytest

from fp8gate.validation.arms import read_arm

pytestmark = pytest.mark.slow
ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
PATIENT = {
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_worker_niceness": "0",
}
WITH_A_LONG_RUN = ("stages=[convergence,stability]", "stability.long_steps=60", "stability.checkpoint_interval=20")


def add_node(ray, sessions):
    """Ray gives a node a fixed time to start, which a busy machine can miss."""
    for _ in range(5):
        try:
            return ray.add_node(num_cpus=1, include_dashboard=False, dashboard_agent_listen_port=0)
        except Exception as error:
            print(error, *(file.read_text()[-1500:] for file in sessions.glob("ray/session_latest/logs/raylet*.err")))
    pytest.fail("a Ray node did not start")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its address, the nodes' homes, and a function that kills the second node. Each has one CPU."""
    homes, nodes = [tmp_path_factory.mktemp("node") for _ in range(2)], []
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp") as sessions, pytest.MonkeyPatch.context() as patch:
        for key, value in (ON_LOOPBACK | PATIENT | {"RAY_TMPDIR": sessions}).items():
            patch.setenv(key, value)
        ray = pytest.importorskip("ray.cluster_utils").Cluster(shutdown_at_exit=False)
        try:
            for home in homes:
                # Without this file, Ray's head asks the clouds' metadata addresses where it runs.
                (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
                with patch.context() as own:
                    own.setenv("HOME", str(home))
                    own.setenv("XDG_CACHE_HOME", str(home))
                    nodes.append(add_node(ray, Path(sessions)))
            assert ray.address.startswith("127.0.0.1:")
            yield f"cluster.address={ray.address}", homes, lambda: ray.remove_node(nodes[1], allow_graceful=False)
        finally:
            ray.shutdown()


@pytest.fixture
def project(new_project):
    project = new_project()
    project.environment |= ON_LOOPBACK
    project.commit_smallest()
    return project


def losses(report):
    arms = [read_arm(Path(each["folder"])) for each in report["arms"]]
    return {
        (arm.request, name): curve.values.tolist()
        for arm in arms
        for name, curve in arm.curves.items()
        if "loss" in name
    }


def test_a_job_that_no_node_can_hold_is_refused(cluster, project):
    code, output, _ = project.run(cluster[0], "device=cuda", "cluster.wait=0")
    assert code == 2
    assert "no node of the Ray cluster has 1 CPU, 1 GPU" in output


def test_a_flow_outlives_a_node_and_gives_the_losses_of_a_local_one(cluster, project, new_project):
    address, (head, second), kill_second = cluster
    local = new_project()
    local.commit_smallest()
    at_home = local.start(*WITH_A_LONG_RUN)
    flow = project.start(address, "workers=2", *WITH_A_LONG_RUN)
    project.wait_for(lambda: any(second.glob("fp8gate/*/job-*/arms/.unfinished-*")) or flow.poll() is not None)
    kill_second()
    code, output, report = project.finish(flow)
    assert (code, report["errors"]) == (0, []), output
    assert "a Ray worker was lost" in output
    assert not any(head.glob("fp8gate/*/job-*"))

    _, _, expected = local.finish(at_home)
    assert len(report["arms"]) == 8
    assert losses(report) == losses(expected)
    assert [each["message"] for each in report["findings"]] == [each["message"] for each in expected["findings"]]
