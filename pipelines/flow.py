"""The Prefect flow: conformance, then convergence, stability and throughput for the recipes that conform."""

from collections.abc import Sequence
from dataclasses import replace
from uuid import UUID

from prefect import flow
from prefect.runtime import flow_run

from fp8gate.conf.schema import Config
from fp8gate.pipelines import tasks
from fp8gate.pipelines.serving_flow import judge_serving
from fp8gate.pipelines.tasks import SESSION, Session
from fp8gate.stages.convergence.pairing import judge_arms, judge_conformance
from fp8gate.stages.convergence.stage import (
    Pair,
    judge_baseline,
    judge_convergence,
    judge_metrics,
    needs_more_seeds,
    outlook,
    probe_findings,
)
from fp8gate.stages.stability.stage import judge_long_run, judge_stability
from fp8gate.stages.stability.stress import judge_ladder, judge_warmup
from fp8gate.stages.throughput.from_arms import judge_arm_speed
from fp8gate.validation.arms import BASELINE, LADDER, LONG, NO_WARMUP, Request
from fp8gate.validation.findings import Finding, Report, Status, failed, worst
from fp8gate.validation.stage_names import CONFORMANCE, CONVERGENCE, SERVING, STABILITY, THROUGHPUT, TRAINING_STAGES


@flow(name="fp8gate", flow_run_name="{label}", persist_result=False)
def validate(label: str) -> tuple[Report, UUID]:
    session = SESSION.get()
    config = session.config
    _expect_work(session)
    try:
        findings, recipes = check_conformance(session)
        findings += train_until_decided(session, recipes)
        findings += run_long(session, _not_failed(recipes, findings))
        findings += put_under_stress(session, _not_failed(recipes, findings))
        findings += measure_throughput(session, recipes)
        findings += judge_serving(session, _not_failed(recipes, findings))
    except BaseException:
        # Prefect waits for its task threads, and they wait for the workers.
        session.workers.close()
        raise
    return Report(findings + _never_reached(config, findings), session.errors), UUID(str(flow_run.id))


def check_conformance(session: Session) -> tuple[list[Finding], list[str]]:
    """Also returns the recipes that go on to the costly stages."""
    config = session.config
    if CONFORMANCE not in config.stages:
        return [], list(config.recipes)
    if config.engine.kind == "command":
        requests = [Request(recipe, config.parity.planned_seeds[0], config.train.steps) for recipe in config.recipes]
        session.train(requests, "conformance, inside the first run of each recipe")
        results = {each.precision: judge_conformance(session.arms[each]) for each in requests if each in session.arms}
    else:
        session.meter.begin(CONFORMANCE)
        futures = {recipe: tasks.check_conformance.submit(recipe) for recipe in config.recipes}
        results = session.gather(futures, "conformance of {}".format)
    findings = [finding for found in results.values() for finding in found]
    return findings, _not_failed(list(results), findings)


def train_until_decided(session: Session, recipes: Sequence[str]) -> list[Finding]:
    """Add pairs, look by look, for each recipe whose parity is still open. All recipes share the baselines."""
    config, settings = session.config, session.config.parity
    if not TRAINING_STAGES & set(config.stages):
        return []
    latest: dict[str, list[Finding]] = {}
    undecided = list(recipes)
    for look in settings.planned_looks if CONVERGENCE in config.stages else settings.planned_looks[:1]:
        if not undecided:
            break
        paired = _train_pairs(session, undecided, settings.planned_seeds[:look], config.train.steps)
        undecided = []
        with session.noting_errors(BASELINE):
            for recipe, pairs in paired.items():
                latest[BASELINE] = judge_baseline([pair.baseline for pair in pairs], settings)
                latest[recipe] = _judge_pairs(pairs, config)
                if worst(latest[BASELINE]) is Status.PASS and needs_more_seeds(latest[recipe]):
                    undecided.append(recipe)
                    session.meter.say(outlook(latest[recipe], settings))
    findings = [finding for found in latest.values() for finding in found]
    # What the probes found wrong counts whichever stage trained the arm.
    return [finding for finding in findings if finding.stage in config.stages or finding.status is Status.FAIL]


def _judge_pairs(pairs: Sequence[Pair], config: Config) -> list[Finding]:
    if CONVERGENCE in config.stages:
        findings = judge_convergence(pairs, config.parity) + judge_metrics(pairs, config)
    else:
        findings = probe_findings(pair.candidate for pair in pairs)
    findings += judge_arms(pairs) if config.engine.kind == "command" else []
    return findings + (judge_stability(pairs, config.parity.margin) if STABILITY in config.stages else [])


def run_long(session: Session, recipes: Sequence[str]) -> list[Finding]:
    config, findings = session.config, []
    if not (recipes and STABILITY in config.stages and config.stability.long_steps):
        return []
    paired = _train_pairs(session, recipes, config.parity.planned_seeds[:1], config.stability.long_steps, LONG)
    with session.noting_errors(BASELINE):
        for (pair,) in paired.values():
            findings += judge_long_run(pair, config.parity.margin)
    return findings


def put_under_stress(session: Session, recipes: Sequence[str]) -> list[Finding]:
    """The stress ladder and the warm-up comparison, on the seeds of the first look."""
    config, ladder, findings = session.config, session.config.stability.ladder, []
    if not (recipes and STABILITY in config.stages):
        return []
    seeds = config.parity.planned_seeds[: config.parity.planned_looks[0]]
    if ladder.rungs:
        paired = _train_pairs(session, recipes, seeds, ladder.rungs * ladder.steps, LADDER)
        findings += [judge_ladder(pairs, config) for pairs in paired.values()]
    if config.stability.compare_warmup:
        usual = {name: [Request(name, seed, config.train.steps) for seed in seeds] for name in recipes}
        cold = {one: replace(one, variant=NO_WARMUP) for each in usual.values() for one in each}
        session.train(cold.values(), f"training {len(seeds)} x {config.train.steps} steps without a BF16 warm-up")
        for requests in usual.values():
            if all(one in session.arms and cold[one] in session.arms for one in requests):
                findings.append(judge_warmup([Pair(session.arms[cold[one]], session.arms[one]) for one in requests]))
    return findings


def measure_throughput(session: Session, recipes: Sequence[str]) -> list[Finding]:
    if not (recipes and THROUGHPUT in session.config.stages):
        return []
    if session.config.engine.kind == "command":
        return _speed_of_arms(session, recipes)
    session.meter.begin(THROUGHPUT)
    return session.gather({THROUGHPUT: tasks.measure_throughput.submit(recipes)}).get(THROUGHPUT, [])


def _speed_of_arms(session: Session, recipes: Sequence[str]) -> list[Finding]:
    config, parity = session.config, session.config.parity
    paired = _train_pairs(session, recipes, parity.planned_seeds[: parity.planned_looks[0]], config.train.steps)
    least, crowded = config.throughput.least_speedup, config.workers != 1
    return [judge_arm_speed(pairs, least, side_by_side=crowded) for pairs in paired.values()]


def _expect_work(session: Session) -> None:
    """All that is known beforehand, so that the time left means something from the start."""
    config, timing = session.config, session.config.throughput
    precisions, seeds = (BASELINE, *config.recipes), config.parity.planned_seeds[: config.parity.planned_looks[0]]
    own_loop = config.engine.kind != "command"
    if CONFORMANCE in config.stages and own_loop:
        session.meter.expect(tasks.CONFORMANCE_STEPS * len(config.recipes))
    if TRAINING_STAGES & set(config.stages):
        session.expect(Request(name, seed, config.train.steps) for name in precisions for seed in seeds)
    if STABILITY in config.stages and config.stability.long_steps:
        session.expect(Request(name, seeds[0], config.stability.long_steps, LONG) for name in precisions)
    if STABILITY in config.stages and (ladder := config.stability.ladder).rungs:
        session.expect(
            Request(name, seed, ladder.rungs * ladder.steps, LADDER) for name in precisions for seed in seeds
        )
    if STABILITY in config.stages and config.stability.compare_warmup:
        session.expect(Request(name, seed, config.train.steps, NO_WARMUP) for name in config.recipes for seed in seeds)
    if THROUGHPUT in config.stages and own_loop:
        session.meter.expect(timing.rounds * timing.steps * len(precisions))


def _train_pairs(
    session: Session, recipes: Sequence[str], seeds: Sequence[int], steps: int, variant: str = ""
) -> dict[str, list[Pair]]:
    """The pairs of each recipe that has them all. One with a crashed arm has none: no seed is ever dropped."""
    requests = {name: [Request(name, seed, steps, variant) for seed in seeds] for name in (*recipes, BASELINE)}
    doing = f"training {len(seeds)} x {steps} steps of {', '.join(requests)}"
    session.train((request for each in requests.values() for request in each), doing)
    arms = {
        name: [session.arms[one] for one in each] for name, each in requests.items() if set(each) <= set(session.arms)
    }
    baselines = arms.pop(BASELINE, None)
    return {name: list(map(Pair, own, baselines)) for name, own in arms.items()} if baselines else {}


def _not_failed(recipes: Sequence[str], findings: Sequence[Finding]) -> list[str]:
    return [recipe for recipe in recipes if not failed(each for each in findings if each.subject == recipe)]


def _never_reached(config: Config, findings: Sequence[Finding]) -> list[Finding]:
    """A stage that was asked for and gave nothing is on record as skipped. Serving records its own."""
    judged = {(finding.stage, finding.subject) for finding in findings}
    return [
        Finding(stage, "stage", recipe, Status.SKIPPED, f"{stage} was not judged, after an earlier failure or error")
        for recipe in config.recipes
        for stage in config.stages
        if (stage, recipe) not in judged and stage != SERVING
    ]
