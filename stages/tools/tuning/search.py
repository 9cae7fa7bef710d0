"""Which choices to measure, and in what order. docs/guides/tuning.md describes the method."""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from fp8gate.kernels.recipes import GEMMS
from fp8gate.stages.tools.tuning.choice import Choice
from fp8gate.stages.tools.tuning.trials import OverBudget, Standing, Trial, Trials

CONFIRMATIONS = 3
"""Each is another chance for a choice at the margin to pass by luck, so there are few."""
OUTLYING = 2.0
"""Times the median layer's error."""
MOST_SECOND_CHANCES = 8
"""With up to this many coarse layers, each is tried in FP8 again once the others are in BF16."""
PASSING = (Standing.PASSED, Standing.CONFIRMED)


class Search:
    def __init__(self, trials: Trials, least_share: float = 0.0) -> None:
        """The gate takes no flow with under `least_share` of its FLOPs in FP8, so such a choice comes last.

        So does one that it refuses for a changed recipe under a standard name.
        """
        self.trials, self.config, self.least_share = trials, trials.config, least_share
        self.ran_out = False
        """Whether the budget ended it."""
        self._starts: dict[str, Trial] = {}

    @property
    def can_keep_layers(self) -> bool:
        return self._can_pass("exclude")

    @property
    def emulated(self) -> bool:
        """If some recipes run on FP8 hardware, only those are in the race."""
        return all(each.emulated for each in self._starts.values() if not each.broken)

    def run(self) -> Trial | None:
        """The confirmed choice, if there is one."""
        for _ in range(CONFIRMATIONS):
            try:
                self._explore()
            except OverBudget:
                self.ran_out = True
            if not (best := self._best()):
                return None
            if self.trials.confirm(best.choice).standing is Standing.CONFIRMED:
                return best
        return None

    def merit(self, trial: Trial) -> float:
        """The FP8 share if timings are emulated, and else the speed-up, as well as it is known so far."""
        if self.emulated:
            return trial.fp8_share or 0.0
        if measured := trial.net_speed or trial.speed:
            return measured.value or 0.0
        start = self._starts.get(trial.choice.recipe)
        if trial.emulated or not (start and start.speed and start.speed.value):
            return 0.0
        # The time that FP8 saves is taken to follow its share of the FLOPs.
        kept = (trial.fp8_share or 0.0) / start.fp8_share if start.fp8_share else 1.0
        return 1 / (1 - kept * (1 - 1 / start.speed.value))

    def _can_pass(self, placeholder: str) -> bool:
        return self.config.engine.built_in_loop or placeholder in getattr(self.config.engine, "placeholders", ())

    def _best(self) -> Trial | None:
        passing = (each for each in self.trials.known.values() if each.standing in PASSING and self._pays(each))
        return max(passing, key=self._rank, default=None)

    def _pays(self, trial: Trial) -> bool:
        return self.emulated or self.merit(trial) > 1

    def _rank(self, trial: Trial) -> tuple[bool, float, float, float]:
        error = statistics.fmean(trial.errors.values()) if trial.errors else 0.0
        share = trial.fp8_share or 0.0
        counts = share >= self.least_share and not trial.choice.alters_a_standard_recipe(self.config)
        return counts, round(self.merit(trial), 3), round(share, 3), -error

    def _could_win(self, trial: Trial) -> bool:
        best = self._best()
        return not trial.broken and self._pays(trial) and (not best or self._rank(trial)[:-1] > self._rank(best)[:-1])

    def _explore(self) -> None:
        """Measurements are remembered, so after a failed confirmation this goes on where that leaves it."""
        for recipe in self.config.recipes:
            self._starts[recipe] = start = self._without_coarse_layers(Choice(recipe))
            if not start.broken:
                self.trials.time(start.choice)
        starts = sorted(self._starts.values(), key=self._rank, reverse=True)
        tested = [self._test(self._forgiving(each).choice) for each in starts if self._could_win(each)]
        for start in tested:
            whole = self.trials.scout(Choice(start.choice.recipe))
            if start.standing not in PASSING and self._could_win(start):
                self._keep_more(start)
            elif (start.fp8_share or 0) < (whole.fp8_share or 0) * (1 - 1 / len(GEMMS)) and self._can_pass(
                "bf16_gemms"
            ):
                # The layers cost more than one GEMM of each would.
                self._try(replace(whole.choice, gemms=("wgrad",)))

    def _without_coarse_layers(self, choice: Choice) -> Trial:
        """The worst go first, since one layer's outliers can make others look bad."""
        trial = self.trials.scout(choice)
        if trial.broken or not trial.blamed or not self.can_keep_layers:
            return trial
        worst = max(trial.errors[layer] for layer in trial.blamed)
        layers = {layer for layer in trial.blamed if trial.errors[layer] >= worst / 2}
        if layers == set(trial.errors) or layers <= choice.layers:
            return trial
        return self._without_coarse_layers(choice.keeping(layers))

    def _forgiving(self, start: Trial) -> Trial:
        """Without the layers that were coarse only because of others."""
        choice = start.choice
        if 1 < len(choice.layers) <= MOST_SECOND_CHANCES and not start.gross:
            ranked = self._by_error(choice.recipe, choice.layers)
            choice = _fewest(choice, ranked, lambda each: not (self.trials.scout(each).blamed or self._is_gross(each)))
        return self.trials.scout(choice)

    def _test(self, choice: Choice) -> Trial:
        """Further seeds may show further layers to be coarse."""
        trial = self.trials.test(choice)
        more = trial.blamed - choice.layers
        if trial.standing in PASSING or trial.broken or not (self.can_keep_layers and set() < more < {*trial.errors}):
            return trial
        return self._test(choice.keeping(more))

    def _keep_more(self, start: Trial) -> None:
        """For a recipe that misses the margin though no layer is coarse."""
        choice, recipe = start.choice, start.choice.recipe
        if best := self._best():
            # Searching each recipe's layers from the start would cost as much again, and mostly find the same.
            self._try(replace(best.choice, recipe=recipe))
            return
        if start.gross and start.errors and self.can_keep_layers:
            rest = self._by_error(recipe, set(start.errors))
            found = _fewest(choice.keeping(rest), rest, lambda each: not self._is_gross(each))
            if not found.layers >= set(rest) and self._passes(choice := found):
                return
        trial = self.trials.scout(choice)
        enough = next((each for each in self._likely_cures(trial) if self._try(each)), None)
        if self.can_keep_layers:
            # A cure may keep more than it needs to, and a few layers may do where it took a GEMM or a block.
            if not enough or enough != choice.keeping(enough.layers):
                enough = choice.keeping(trial.errors)
            _fewest(enough, self._by_error(recipe, enough.layers - choice.layers), self._passes)

    def _likely_cures(self, trial: Trial) -> Iterator[Choice]:
        """Those that keep least in BF16 come first."""
        choice, errors = trial.choice, trial.errors
        usual = statistics.median(errors.values()) if errors else 0.0
        if self.can_keep_layers and (outliers := [name for name in errors if errors[name] > OUTLYING * usual]):
            yield choice.keeping(outliers)
        blocks = _blocks(errors) if self.can_keep_layers else []
        for first, last in ((0, 1), (1, 1)):
            if first + last < len(blocks) and self.config.engine.built_in_loop:
                yield replace(choice, first_blocks=first, last_blocks=last)
            elif first + last < len(blocks):
                yield choice.keeping([*blocks[0] * first, *blocks[-1] * last])
        if self._can_pass("bf16_gemms") and self.config.recipe[choice.recipe].uniform:
            yield from (replace(choice, gemms=gemms) for gemms in (("wgrad",), ("dgrad", "wgrad")))

    def _try(self, choice: Choice) -> bool:
        """Whether it passes. One that could not win is not tested."""
        trial = self.trials.scout(choice)
        return trial.standing in PASSING or (self._could_win(trial) and self._passes(choice))

    def _is_gross(self, choice: Choice) -> bool:
        return self.trials.scout(choice).gross

    def _passes(self, choice: Choice) -> bool:
        return self.trials.test(choice).standing in PASSING

    def _by_error(self, recipe: str, layers: frozenset[str] | set[str]) -> list[str]:
        """The least error first, as the recipe showed it with every layer in FP8."""
        errors = self.trials.scout(Choice(recipe)).errors
        return sorted(layers, key=lambda layer: (errors.get(layer, 0.0), layer))


def _blocks(layers: Iterable[str]) -> list[list[str]]:
    """The layers, in order, by the first number in their names."""
    numbered = [(int(match[1]), name) for name in layers if (match := re.search(r"(?:^|\.)(\d+)\.", name))]
    return [[name for own, name in numbered if own == block] for block in sorted({own for own, _ in numbered})]


def _fewest(choice: Choice, layers: Sequence[str], will_do: Callable[[Choice], bool]) -> Choice:
    """Give back to FP8 as many of `layers` as leave a choice that will do, by halves and in their order.

    `choice` has them all in BF16, and is taken to do; without any of them it is taken not to.
    """
    if len(layers) < 2:
        return choice
    first, second = layers[: len(layers) // 2], layers[len(layers) // 2 :]
    if will_do(fewer := replace(choice, layers=choice.layers.difference(first))):
        return _fewest(fewer, second, will_do)
    if will_do(fewer := replace(choice, layers=choice.layers.difference(second))):
        return _fewest(fewer, first, will_do)
    choice = _fewest(choice, first, will_do)
    return _fewest(choice, second, will_do)
