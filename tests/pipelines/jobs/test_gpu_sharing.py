import pytest

from fp8gate.pipelines.jobs.gpu_sharing import fitting

GIB = 2**30


@pytest.mark.parametrize(
    ("free", "step", "cores", "count"), [(78, 2, 16, 4), (78, 2, 3, 2), (78, 2, 1, 1), (78, 6, 16, 2), (78, 60, 16, 1)]
)
def test_arms_share_a_gpu_as_far_as_memory_and_cores_allow(free, step, cores, count):
    assert fitting(free * GIB, step * GIB, cores) == count
