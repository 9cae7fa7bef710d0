import httpx
import pytest

from fp8gate.pipelines.runtime.prefect_server import prefect_server, starts_slowly


@pytest.mark.slow
def test_a_whole_server_registers_the_blocks_that_a_temporary_one_left_out(tmp_path, monkeypatch):
    for key in ("PREFECT_API_URL", "PREFECT_HOME", "no_proxy"):
        monkeypatch.setenv(key, "")

    def block_types(address):
        with prefect_server(tmp_path, tmp_path / "log", address) as url:
            return httpx.post(f"{url}/block_types/filter", timeout=300, trust_env=False).json()

    assert starts_slowly(tmp_path)
    assert block_types(None) == []
    assert not starts_slowly(tmp_path)
    assert "secret" in [each["slug"] for each in block_types(("127.0.0.1", 0))]
