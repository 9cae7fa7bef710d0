"""Do the early warnings stay quiet in healthy long runs, and come before the loss moves when an outlier grows?

Usage: python benchmarks/early_warnings.py FOLDER [KEY=VALUE ...] [--runs 10] [--seed 0] [--outlier]
Runs take the recipes in turn, two to a seed and its baseline. Arms already in FOLDER are judged without training.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.stability.judging import judge_long_run
from fp8gate.stages.tools.faults.outlier import GrowsAnOutlier
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.stages.training.engines.run_arm import run_arm
from fp8gate.validation.arms import BASELINE, LONG, TRAIN_LOSS, ArmWriter, Request, read_arm
from fp8gate.validation.findings import Status
from fp8gate.validation.pairs import Pair
from fp8gate.validation.rules import early_warnings, parity
from fp8gate.validation.rules.live_divergence import WINDOW

MOVED_PERCENT = 0.5
"""The loss has moved from the step at which its median gap to BF16 over a window passes this for good."""


class WithOutlier(LocalEngine):
    def trainer(self, config, *, seed, backend):
        return GrowsAnOutlier(config, self.workload, self.device, seed=seed, backend=backend)


def trained(engine, request, folder):
    folder = folder / f"{request.precision}-seed{request.seed}"
    if not folder.is_dir():
        with ArmWriter(folder, request) as writer, tempfile.TemporaryDirectory() as work:
            writer.finish(*run_arm(engine, writer, ArmJob(request=request, checkpoints=Path(work) / "checkpoints")))
    return read_arm(folder)


def moves_at(candidate, baseline):
    own = candidate.curves[TRAIN_LOSS].values
    gaps = parity.gap(own, baseline.curves[TRAIN_LOSS].values[: len(own)])
    near = np.flatnonzero(np.median(sliding_window_view(gaps, WINDOW), axis=1) <= MOVED_PERCENT)
    return None if near[-1] == len(own) - WINDOW else int(near[-1]) + WINDOW // 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--outlier", action="store_true")
    args = parser.parse_intermixed_args()
    config = load_config(["stability.long_steps=1700", "probes.interval=1000", *args.overrides])
    engine, steps = (WithOutlier if args.outlier else LocalEngine)(config), config.stability.long_steps
    for index in range(args.runs):
        recipe, seed = config.recipes[index % len(config.recipes)], args.seed + index // 2
        arm, baseline = (trained(engine, Request(name, seed, steps, LONG), args.folder) for name in (recipe, BASELINE))
        nearest = early_warnings.replay(arm.curves.values(), steps).nearest
        print(f"{arm.request}: share of each limit reached:")
        print("  " + ", ".join(f"{key} {each.level / each.limit:.2f}" for key, each in sorted(nearest.items())))
        for finding in judge_long_run(Pair(arm, baseline), config.parity.margin):
            if finding.required and finding.status is not Status.PASS:
                print(f"  {finding.status} {finding.check}: {finding.message}")
        if args.outlier:
            print(f"  the loss moves at step {moves_at(arm, baseline)}")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
