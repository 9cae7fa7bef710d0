import pytest

from fp8gate.validation.logs import read_log


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes as a log file."""

    def read(content, also=()):
        path = tmp_path / "log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(path, also)

    return read


@pytest.fixture(scope="session")
def points():
    return lambda curve: curve and dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
