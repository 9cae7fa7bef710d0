"""The peak memory of conformance inside a model, beside that of its training step, in copies of the weights.

python benchmarks/conformance_memory.py [KEY=VALUE ...], on a GPU. The default model has 1B parameters.
"""

import gc
import sys
import time

import torch

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.conformance.in_model.invariants import check_model
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.validation.findings import Report

MODEL = ["model.layers=16", "model.width=2048", "model.heads=16", "model.ffn_width=8192", "train.sequence_length=1024"]


def main(*overrides):
    config = load_config(
        [*MODEL, "recipes=[tensorwise]", "train.evaluation_batches=1", "train.bf16_warmup=0.01", *overrides]
    )
    engine = LocalEngine(config)
    (backend,) = engine.backends.values()
    with engine.trainer(config, seed=0, backend=backend) as trainer:
        parameters = sum(each.numel() for each in trainer.model.parameters())
        for _ in range(config.train.bf16_steps + 2):
            trainer.step()
    step = torch.cuda.max_memory_allocated() / (4 * parameters)
    del trainer
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    report = Report(check_model(lambda each: engine.trainer(each, seed=0, backend=backend), config))
    peak = torch.cuda.max_memory_allocated() / (4 * parameters)
    print(f"{torch.cuda.get_device_name()}, {backend.label}, {parameters / 1e9:.2f}B parameters: {report.verdict}")
    print(f"a step peaks at {step:.2f} copies, conformance at {peak:.2f}, in {time.perf_counter() - started:.0f} s")
    for finding in report.findings:
        if finding.status != "pass":
            print(finding.status, finding.check, finding.message)


if __name__ == "__main__":
    main(*sys.argv[1:])
