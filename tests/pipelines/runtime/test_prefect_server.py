from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from fp8gate.pipelines.runtime.prefect_server import prefect_server, starts_slowly


@pytest.fixture(autouse=True)
def no_server_of_the_users(monkeypatch):
    for key in ("PREFECT_API_URL", "PREFECT_HOME", "no_proxy"):
        monkeypatch.setenv(key, "")


@pytest.mark.slow
def test_a_whole_server_registers_the_blocks_that_a_temporary_one_left_out(tmp_path):
    def block_types(address):
        with prefect_server(tmp_path, tmp_path / "log", address) as url:
            return httpx.post(f"{url}/block_types/filter", timeout=300, trust_env=False).json()

    assert starts_slowly(tmp_path)
    assert block_types(None) == []
    assert not starts_slowly(tmp_path)
    assert "secret" in [each["slug"] for each in block_types(("127.0.0.1", 0))]


@pytest.mark.slow
def test_a_temporary_server_turns_away_none_of_several_writers(tmp_path):
    with prefect_server(tmp_path, tmp_path / "log") as url, httpx.Client(timeout=300, trust_env=False) as client:
        flow = client.post(f"{url}/flows/", json={"name": "flow"}).json()["id"]
        run = client.post(f"{url}/flow_runs/", json={"flow_id": flow}).json()["id"]

        def start_task(key):
            task = {"flow_run_id": run, "task_key": "task", "dynamic_key": str(key)}
            return client.post(f"{url}/task_runs/", json=task).status_code

        with ThreadPoolExecutor(4) as threads:
            assert set(threads.map(start_task, range(40))) == {201}
