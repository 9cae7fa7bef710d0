import pytest

from fp8gate.validation.arms import TRAIN_LOSS, ArmWriter, Request, read_arm
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.report import Outcome

GAP = {"lower": -0.1, "upper": 0.3, "runs": 3, "gaps": [0.0, 0.1, 0.2]}
SPEED = {"lower": 0.4, "upper": 0.6, "emulated": True}
HEALTHY = (
    Finding("conformance", "casts", "blockwise", Status.PASS, "bit for bit"),
    Finding("convergence", "parity", "blockwise", Status.PASS, "gap +0.1%", 0.1, 1.0, details=GAP),
    Finding("throughput", "speed", "blockwise", Status.WARN, "half the speed", 0.5, details=SPEED),
)


@pytest.fixture
def make_outcome():
    def make(*more, findings=HEALTHY, errors=(), extra=None, **fields):
        config = {
            "recipes": ["blockwise"],
            "recipe": {"blockwise": {}, "mxfp8": {}},
            "stages": ["conformance", "convergence", "throughput"],
            "parity": {"margin": 1.0},
            "train": {"steps": 3},
        }
        setup = {
            "parameters": 10**6,
            "hardware": {"name": "CPU"},
            "backends": {"blockwise": "emulated"},
            "emulated": ["blockwise"],
        }
        described = {"profile": "smoke", "commit": "a" * 40, "command": "fp8gate run", "config": config, "setup": setup}
        return Outcome(Report([*findings, *more], list(errors), described | (extra or {})), **fields)

    return make


@pytest.fixture
def make_arm(tmp_path):
    def make(precision, seed=0, losses=(3.0, 2.0, 1.0), probes=None):
        """`probes` holds the metrics under `layers/`, by step."""
        folder = tmp_path / f"{precision}-{seed}"
        with ArmWriter(folder, Request(precision, seed, len(losses))) as writer:
            for step, loss in enumerate(losses, 1):
                writer(step, {TRAIN_LOSS: loss})
            for step, metrics in (probes or {}).items():
                writer(step, {f"layers/{name}": value for name, value in metrics.items()})
            writer.finish({}, [])
        return read_arm(folder)

    return make
