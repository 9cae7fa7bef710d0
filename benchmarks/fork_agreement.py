"""Do forks give the gap of whole runs? For the first recipe, and for degraded forms of it.

Usage: python benchmarks/fork_agreement.py OUT.csv [KEY=VALUE ...] [--config FILE] [--seeds 20] [--jobs 1]
Run it in the folder of the workload's code. Seeds that are already in OUT.csv are not trained again.

Of the `--candidates`, `control` has E5M2 in its forward pass, which takes `backend=emulated`. `truncating` is the
control of `fp8gate calibrate`, and runs on any backend.
"""

import argparse
import csv
import functools
import multiprocessing
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.convergence.design import fork_steps
from fp8gate.stages.training.engines.protocol import ArmJob, open_engine
from fp8gate.validation.arms import BASELINE, HELD_OUT_LOSS, Request, fork_at
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.forks import ForkedGaps

CANDIDATES = ("healthy", "control", "truncating")


@functools.cache
def engine_for(overrides, file, candidates):
    config = load_config(list(overrides), file)
    healthy = config.recipe[config.recipes[0]]
    recipes = {name: replace(healthy, forward_format="e5m2") if name == "control" else healthy for name in candidates}
    return open_engine(replace(config, recipes=tuple(recipes), recipe=recipes))


def train_seed(overrides, file, candidates, out, seed):
    """Adds a row for each candidate: its name, the seed, the whole run's gap and each fork's."""
    engine = engine_for(overrides, file, candidates)
    config, forks = engine.config, fork_steps(engine.config)

    def loss(precision, fork=0, **job):
        seen = {}
        request = Request(precision, seed, config.train.steps, fork_at(fork) if fork else "")
        arm = ArmJob(request=request, degraded=precision == "truncating", **job)
        engine.train(arm, None, lambda step, metrics: seen.update(metrics))
        return seen[HELD_OUT_LOSS]

    with tempfile.TemporaryDirectory() as trunk:
        baseline = loss(BASELINE, trunk=Path(trunk), saved_steps=tuple(forks))
        for name in candidates:
            losses = [loss(name), *(loss(name, fork, trunk=Path(trunk, str(fork))) for fork in forks)]
            with out.open("a") as rows:
                rows.write(",".join(map(str, [name, seed, *parity.gap(losses, baseline).round(4)])) + "\n")


def summarise(rows, config):
    rows = sorted(rows, key=lambda row: int(row[1]))
    for name in dict.fromkeys(row[0] for row in rows):
        gaps = np.array([row[2:] for row in rows if row[0] == name], dtype=float)
        forked = ForkedGaps(start=config.train.bf16_steps, steps=fork_steps(config), gaps=gaps[:, 1:], whole=gaps[:, 0])
        series = {"whole": forked.whole, "line": forked.on_line, "parabola": forked.on_parabola}
        series |= {f"from {step}": gaps[:, index] for index, step in enumerate(forked.steps, 1)}
        print(f"{name}, {len(gaps)} seeds, margin {config.parity.margin}:", *forked.decide(config.parity.margin))
        for label, values in series.items():
            estimate = parity.paired(values)
            print(f"  {label:10} {estimate.mean:+.3f} ± {estimate.standard_error:.3f}, SD {estimate.sd:.3f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--candidates", nargs="+", default=["healthy", "control"], choices=CANDIDATES)
    args = parser.parse_args()
    args.out.touch()
    done = {int(row[1]) for row in csv.reader(args.out.read_text().splitlines())}
    if seeds := sorted(set(range(args.seeds)) - done):
        train = functools.partial(train_seed, tuple(args.overrides), args.config, tuple(args.candidates), args.out)
        with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
            pool.map(train, seeds, chunksize=1)
    summarise(csv.reader(args.out.read_text().splitlines()), load_config(args.overrides, args.config))


if __name__ == "__main__":
    main()
