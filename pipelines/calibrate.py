"""Training a calibration's arms. They are kept like any others, but are no evidence for or against a tree."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from fp8gate.conf.schema import Config
from fp8gate.pipelines.jobs import arm
from fp8gate.pipelines.jobs.engine import survey
from fp8gate.pipelines.reuse.arm_fingerprints import folder_name
from fp8gate.pipelines.runtime.home import make_home
from fp8gate.pipelines.runtime.housekeeping import flow_log
from fp8gate.pipelines.runtime.progress import Meter
from fp8gate.pipelines.workers.local import Workers
from fp8gate.stages.convergence.judging import judge_baseline, judge_convergence
from fp8gate.stages.convergence.odds import STAGE, judge_control, judge_odds
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.validation.arms import BASELINE, Arm, Request, read_arm
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.pairs import EVALUATIONS, Pair
from fp8gate.validation.rules.pairing import judge_arms

FIRST_SEED = 1_000_000
"""Far from a flow's seeds, so that what is learnt here does not choose the verdict there."""
CONTROL_PAIRS = 3


def calibrate(config: Config, directory: Path, count: int) -> Report:
    """`count` pairs for each recipe, and a control for the first."""
    home, steps, seeds = make_home(), config.train.steps, range(FIRST_SEED, FIRST_SEED + count)
    with flow_log() as log, Workers(directory, log) as workers, Meter() as meter:
        workers.grow_to(1)
        setup = workers.call(meter.advance, survey, config)
        threads = ThreadPoolExecutor(workers.spread(setup.hardware["device"], config.engine.ranks, config.workers))

        def train(requests: Sequence[Request], *, degraded: bool = False) -> list[Arm]:
            def one(request: Request) -> Arm:
                folder = home / "arms" / (folder_name(request, config, setup) + "-control" * degraded)
                if folder.is_dir():
                    meter.advance(steps)
                else:
                    job = ArmJob(request=request, degraded=degraded)
                    workers.call(
                        meter.advance,
                        arm.train,
                        config,
                        setup,
                        job,
                        folder,
                        None if degraded else home / "evidence" / STAGE,
                    )
                return read_arm(folder)

            meter.begin(
                f"training {len(requests)} x {steps} steps of {requests[0].precision}" + ", degraded" * degraded
            )
            return list(threads.map(one, requests))

        meter.expect(steps * (count * (1 + len(config.recipes)) + min(count, CONTROL_PAIRS)))
        try:
            baselines = train([Request(BASELINE, seed, steps) for seed in seeds])
            findings = [each for each in judge_baseline(baselines, config.parity) if each.status is not Status.PASS]
            for recipe in config.recipes:
                requests = [Request(recipe, seed, steps) for seed in seeds]
                findings += _judge_healthy(list(map(Pair, train(requests), baselines)), config)
            if baselines[0].manifest.get("attached", True):
                requests = [Request(config.recipes[0], seed, steps) for seed in seeds[:CONTROL_PAIRS]]
                findings += judge_control(list(map(Pair, train(requests, degraded=True), baselines)), config.parity)
            else:
                message = "no control was run: it is degraded through fp8gate.attach, which the trainer does not call"
                findings.append(Finding(STAGE, "control", config.recipes[0], Status.SKIPPED, message))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return Report(findings, extra={"config": asdict(config), "seeds": list(seeds)})


def _judge_healthy(pairs: Sequence[Pair], config: Config) -> list[Finding]:
    """A candidate that is broken gives no odds for a healthy one."""
    found = judge_convergence(pairs, config.parity) + judge_arms(pairs)
    measured_gap = [each for each in found if each.check in EVALUATIONS and "gaps" in each.details]
    broken = [each for each in found if each.status in (Status.FAIL, Status.INCONCLUSIVE) and each not in measured_gap]
    return broken or judge_odds(pairs, config.parity)
