"""Stage 2: does a BF16 warm-up followed by FP8 end as well as BF16 throughout?"""

from collections.abc import Sequence

from fp8gate.stages.convergence import design, judging
from fp8gate.stages.paired_training import first_seeds
from fp8gate.stages.protocol import Stage, Work, conforming
from fp8gate.validation.arms import BASELINE, Request
from fp8gate.validation.findings import Finding, Status, worst
from fp8gate.validation.rules.pairing import judge_arms

SEEDS_AT_ONCE = 8
"""Under forks. Each seed holds three copies of the model and optimiser on disk until its forks have ended."""


class Convergence(Stage):
    def expected(self, work: Work) -> Sequence[Request]:
        seeds = first_seeds(work.config)
        return design.requests_for(work.config, dict.fromkeys(work.config.recipes, len(seeds)), seeds)

    def judge(self, work: Work, earlier: Sequence[Finding]) -> list[Finding]:
        """Add seeds, look by look, for each recipe whose parity is still open."""
        config, settings = work.config, work.config.parity
        if settings.design == "forks" and (why := design.why_no_forks(config)):
            work.say(f"Note: parity is judged on whole runs, not on forks: {why}")
        looks = _Looks(work, conforming(config, earlier))
        for look in settings.planned_looks:
            seeds = settings.planned_seeds[:look]
            if not looks.take(seeds, list(looks.whole_pairs)):
                break
            # Whole runs of these very seeds may settle a doubt about their forks, and the last look has no other.
            if (behind := looks.short_of_whole_runs(look)) and not looks.take(seeds, behind):
                break
            for recipe in looks.whole_pairs if look < settings.planned_looks[-1] else ():
                work.say(judging.outlook(looks.latest[recipe], settings))
        return [finding for found in looks.latest.values() for finding in found]


STAGE = Convergence()


class _Looks:
    def __init__(self, work: Work, recipes: Sequence[str]) -> None:
        self.work = work
        self.latest: dict[str, list[Finding]] = {}
        self.whole_pairs = dict.fromkeys(recipes, 0)
        """By recipe that is still open."""
        self._spent_on: set[Request] = set()

    def short_of_whole_runs(self, look: int) -> list[str]:
        """The open recipes that need one for each seed of this look, and have fewer."""
        forked = self.latest if design.uses_forks(self.work.config) else {}
        fewer = (recipe for recipe, count in self.whole_pairs.items() if count < look)
        return [recipe for recipe in fewer if recipe not in forked or judging.needs_whole_runs(forked[recipe])]

    def take(self, seeds: Sequence[int], recipes: Sequence[str]) -> bool:
        """Train and judge these open recipes on these seeds. False if there is none, or the budget forbids it."""
        work, config, short = self.work, self.work.config, self.short_of_whole_runs(len(seeds))
        whole_pairs = {recipe: len(seeds) if recipe in short else self.whole_pairs[recipe] for recipe in recipes}
        requests = design.requests_for(config, whole_pairs, seeds)
        if not recipes or not _within_budget(work, self._spent_on, requests):
            return False
        self._spent_on.update(requests)
        _train(work, requests, seeds)
        still_open = {}
        with work.noting_errors(BASELINE):
            for recipe, count in whole_pairs.items():
                # No seed is ever dropped, so a recipe with a crashed arm is not judged at this look.
                if not all(each in work.arms for each in design.requests_for(config, {recipe: count}, seeds)):
                    continue
                self.latest[BASELINE] = _judge_baselines(work, seeds)
                self.latest[recipe] = _judge_recipe(work, recipe, seeds, count, self.latest[BASELINE])
                if worst(self.latest[BASELINE]) is Status.PASS and judging.needs_more_seeds(self.latest[recipe]):
                    still_open[recipe] = count
        closed = set(recipes) - set(still_open)
        self.whole_pairs = {key: count for key, count in (self.whole_pairs | still_open).items() if key not in closed}
        return True


def _train(work: Work, requests: Sequence[Request], seeds: Sequence[int]) -> None:
    config, forks = work.config, design.uses_forks(work.config)
    names = ", ".join(dict.fromkeys(each.precision for each in requests))
    doing = f"training {len(seeds)} x {config.train.steps} steps of {names}" + ", with forks" * forks
    waiting = list(dict.fromkeys(each.seed for each in requests if each not in work.arms))
    size = SEEDS_AT_ONCE if forks else len(seeds)
    work.expect(requests)
    for first in range(0, len(waiting), size):
        work.train([each for each in requests if each.seed in waiting[first : first + size]], doing)


def _judge_baselines(work: Work, seeds: Sequence[int]) -> list[Finding]:
    config = work.config
    findings = judging.judge_baseline(
        [work.arms[Request(BASELINE, seed, config.train.steps)] for seed in seeds], config.parity
    )
    if design.uses_forks(config):
        (resumed,) = design.pairs_of(work, [design.resume_request(config, seeds[0])])
        findings.append(judging.judge_resumed(resumed, config.parity))
    return findings


def _judge_recipe(
    work: Work, recipe: str, seeds: Sequence[int], whole_pairs: int, of_baseline: Sequence[Finding]
) -> list[Finding]:
    config = work.config
    pairs = design.pairs_of(work, [Request(recipe, seed, config.train.steps) for seed in seeds[:whole_pairs]])
    forks = design.pairs_of(work, design.fork_requests(config, [recipe], seeds)) if design.uses_forks(config) else []
    found = judging.judge_convergence(pairs, config.parity, forks, resumes=judging.resumes_exactly(of_baseline))
    return found + judging.judge_metrics(pairs, config) + judge_arms(pairs, forks)


def _within_budget(work: Work, spent_on: set[Request], requests: Sequence[Request]) -> bool:
    """Reused arms count too, so that running a flow again gives the same verdict."""
    budget, arms = work.config.parity.budget, [work.arms[each] for each in spent_on if each in work.arms]
    if budget is None or not arms:
        return True
    spent = sum(arm.device_hours for arm in arms)
    total = spent * sum(each.own_steps for each in {*spent_on, *requests}) / sum(arm.request.own_steps for arm in arms)
    if total > budget:
        work.say(
            f"Note: parity has used {spent:.2g} device-hours, and its next look would bring that to {total:.2g}, "
            f"over parity.budget={budget:g}"
        )
    return total <= budget
