"""Making random numbers a function of the seed and the step, so that arms stay paired and runs can resume."""

import random

import numpy as np
import torch


def reseed(device: torch.device, seed: int, step: int = 0, rank: int = 0) -> None:
    """Not through `torch.manual_seed`, which records a stack trace for each kind of absent device."""
    mixed = int(np.random.SeedSequence([seed, step, rank] if rank else [seed, step]).generate_state(1)[0])
    random.seed(mixed)
    np.random.seed(mixed)
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)
