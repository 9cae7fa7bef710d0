import os
import signal
import time

import torch
from torch import distributed

from fp8gate.stages.training.engines import rank_process


def total(offset):
    value = torch.tensor(distributed.get_rank() + offset)
    distributed.all_reduce(value)
    rank_process.tell("from", distributed.get_rank())
    return value, os.getpid()


def second_rank(does):
    if distributed.get_rank() == 1:
        if does == "raise":
            raise KeyError("absent")
        if does == "sleep":
            oversleep()
        os.kill(os.getpid(), getattr(signal, does))
    distributed.barrier()


def oversleep():
    time.sleep(3600)


def slow_but_alive(seconds):
    for _ in range(10 * seconds):
        time.sleep(0.1)
        rank_process.beat()
