"""In a worker: how many arms should share one GPU. While one arm runs Python, another's kernels can run."""

from typing import TYPE_CHECKING, cast

from fp8gate.conf.schema import Config
from fp8gate.pipelines.jobs.engine import engine_for
from fp8gate.pipelines.workers.local import Advance, usable_cores

if TYPE_CHECKING:
    from fp8gate.stages.training.engines.local import LocalEngine

MOST_PER_GPU = 4
CONTEXT_BYTES = 2**30
"""What CUDA and its libraries hold in each process."""
STEP_COPIES = 3
"""A worker may hold a recorded step's memory, a probed step's, and the probes' own."""
USABLE_SHARE = 0.6
"""Of the free memory. The rest is for the throughput stage's wider model."""


def count_gpu_workers(advance: Advance, config: Config) -> int:
    """For `engine=torch`, over all GPUs. An arm's memory is measured on one BF16 step."""
    import torch

    engine = cast("LocalEngine", engine_for(config))
    torch.cuda.reset_peak_memory_stats()
    with engine.trainer(config, seed=0, backend=None) as trainer:
        trainer.step()
    del trainer
    step = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    gpus = torch.cuda.device_count()
    return gpus * fitting(torch.cuda.mem_get_info()[0], step, usable_cores() // gpus)


def fitting(free_bytes: int, step_bytes: int, cores: int) -> int:
    """`cores` are those for one GPU. One of them is left to the flow."""
    needed = CONTEXT_BYTES + STEP_COPIES * step_bytes
    return max(1, min(MOST_PER_GPU, cores - 1, int(USABLE_SHARE * free_bytes / needed)))
