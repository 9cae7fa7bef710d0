from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.recipes import RECIPES
from fp8gate.pipelines.jobs.gemm_errors import errors_of


def test_only_fast_accumulation_loses_accuracy_with_k():
    backends = {name: open_backend("emulated", RECIPES[name], "cpu") for name in ("delayed", "blockwise")}
    fast, promoted, rounding = errors_of(backends)
    assert fast.users == ("delayed fprop",)
    assert len(promoted.users) == 5
    assert fast.errors[16384] > 5 * fast.errors[256]
    assert max(promoted.errors.values()) < min(rounding.errors.values()) / 5
