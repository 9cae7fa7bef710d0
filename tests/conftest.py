import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

# The tests run side by side, and small tensors gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not on_gpu:
        return
    import torch

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def _gpu_memory_given_back(request):
    """The workers share one card, and torch would keep the most that any test has used."""
    yield
    if request.node.get_closest_marker("gpu"):
        import torch

        if torch.cuda.memory_reserved() > 2**31:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def public_data():
    """Public recordings and training logs, which are not part of the repository."""
    folder = Path(os.environ.get("FP8GATE_TEST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public test data is absent; FP8GATE_TEST_DATA names its folder")
    return folder
