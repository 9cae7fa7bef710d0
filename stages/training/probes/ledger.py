"""What the probes saw of each layer, and the findings that follow from it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fp8gate.kernels.recipes import GEMMS, Recipe
from fp8gate.stages.training.probes.gemm_check import Reading
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.wording import some

LEAST_GAIN = 0.5
"""Against BF16. A GEMM under it has lost most of its signal, whatever its recipe declares."""
COARSE_ERROR = 0.25
"""Relative RMS against BF16. Healthy recipes give 0.02 to 0.1 in one GEMM."""
EXACT_CAST = 1e-6
"""Relative RMS error of casting a weight. FP32's own rounding gives a tenth of it, and a trained weight 0.03."""
STEPS_TO_LEAVE_GRID = 10
"""Weights that start at zero or from an FP8 checkpoint may hold only FP8 values for the first few."""
LAYERS_NAMED = 3


@dataclass(frozen=True)
class Problem:
    step: int
    layer: str
    part: str
    """A GEMM or a role."""
    text: str
    value: float | None = None
    replay: str = ""


class Ledger:
    def __init__(self, wanted: dict[str, bool], recipe: Recipe | None) -> None:
        self.wanted, self.recipe = wanted, recipe
        """By layer, whether it should run in FP8; and the recipe, which a baseline lacks."""
        self.steps: list[int] = []
        self.problems: dict[str, list[Problem]] = defaultdict(list)
        self.checked: dict[str, set[str]] = defaultdict(set)
        """By layer, the GEMMs that were seen to run as they should."""
        self.not_due: dict[str, set[str]] = defaultdict(set)
        """By layer, the GEMMs that it has no reason to run, such as the wgrad of a frozen weight."""
        self.errors: dict[str, float] = defaultdict(float)
        """By FP8 layer, the largest error against BF16."""

    def judge(self, step: int, name: str, gemm: str, reading: Reading, save: Callable[[], str] = str) -> None:
        def note(check: str, text: str, value: float, replay: str = "") -> None:
            self.problems[check].append(Problem(step, name, gemm, text, value, replay))

        agreement = reading.agreement
        if reading.conforms:
            self.checked[name].add(gemm)
        elif agreement is None:
            how = "FP8 or worse" if reading.error > 0.01 else "another precision"
            note("audit", f"should run in BF16 but ran in {how} (error {reading.error:.2g})", reading.error)
        elif reading.in_bf16:
            note("audit", "should run in FP8 but ran in BF16", reading.error)
        else:
            note("layers", agreement.describe(), agreement.error, "" if self.problems["layers"] else save())
        if agreement is not None and reading.telling:
            self.errors[name] = max(self.errors[name], reading.error)
            if not reading.gain >= LEAST_GAIN:
                note("signal", f"keeps {reading.gain:.0%} of the BF16 result (limit {LEAST_GAIN:.0%})", reading.gain)

    def judge_grid(self, step: int, name: str, ranges: Mapping[str, float]) -> None:
        """Of a weight that is trained."""
        if ranges.get("weight/amax") and ranges["weight/cast_error"] < EXACT_CAST and step >= STEPS_TO_LEAVE_GRID:
            harm = "holds only FP8 values: the master weights pass through FP8, so small updates are lost"
            self.problems["masters"].append(Problem(step, name, "weight", harm))

    def judge_idle(self, step: int, name: str, dweight: Tensor | None) -> None:
        """Of an expert to which no token was routed."""
        if dweight is not None and dweight.any():
            self.problems["layers"].append(Problem(step, name, "wgrad", "got no tokens, but its gradient is not zero"))

    def ran_in_fp8(self) -> list[str]:
        """The FP8 layers that were seen to conform, and never seen not to."""
        wrong = {problem.layer for check in ("layers", "audit") for problem in self.problems[check]}
        return [name for name, in_fp8 in self.wanted.items() if in_fp8 and self.checked[name] and name not in wrong]

    def findings(self, stage: str, subject: str, fp8_share: float, left_out: Mapping[str, str]) -> list[Finding]:
        """`fp8_share` is that of the GEMM FLOPs in `ran_in_fp8`. `left_out` says why layers are not judged."""

        def finding(check: str, status: Status, message: str, **fields: Any) -> Finding:
            return self.failure(stage, check, subject) or Finding(stage, check, subject, status, message, **fields)

        when = self.when()
        if self.recipe is None:
            count = sum(map(bool, self.checked.values()))
            return [finding("audit", Status.PASS if count else Status.SKIPPED, f"{count} layers ran in BF16 {when}")]
        fp8, wanted = self.ran_in_fp8(), [name for name, in_fp8 in self.wanted.items() if in_fp8]
        audit = f"{len(fp8)} of {len(self.wanted)} linear layers, {fp8_share:.0%} of the GEMM FLOPs, ran in FP8"
        in_fp8 = Status.PASS if fp8 else Status.INCONCLUSIVE if self.problems["layers"] or left_out else Status.FAIL
        settled = {name: self.checked[name] | self.not_due[name] for name in wanted}
        unseen = [f"{name} {gemm}" for name in wanted for gemm in GEMMS if gemm not in settled[name]]
        seen = [gemm for gemm in GEMMS if any(gemm in self.checked[name] for name in fp8)]
        listed = " and ".join(filter(None, (", ".join(seen[:-1]), *seen[-1:])))
        conform = f"{listed} of {len(fp8)} layers match the oracle {when}" if fp8 else "no FP8 layer was judged"
        conform += f"; not seen: {some(unseen, LAYERS_NAMED)}" if unseen else ""
        found = [
            finding("layers", Status.WARN if unseen or not fp8 else Status.PASS, conform, details={"unseen": unseen}),
            finding("audit", in_fp8, audit, value=fp8_share),
            finding("signal", *self._coarseness(), details={"errors": dict(self.errors)}),
            finding("masters", Status.PASS, "no master weight was found to lose its precision or its wgrad"),
        ]
        if left_out:
            listing = some([f"{name} ({why})" for name, why in left_out.items()], LAYERS_NAMED)
            found.append(finding("coverage", Status.WARN, f"not judged: {listing}", details={"layers": dict(left_out)}))
        if self.recipe.history:
            found.append(finding("scales", Status.PASS, f"delayed scales are primed and follow their tensors {when}"))
        return found

    def failure(self, stage: str, check: str, subject: str) -> Finding | None:
        """The check's first problem, with the other places that share it."""
        if not (problems := self.problems[check]):
            return None
        first = problems[0]
        details = {"layer": first.layer, "part": first.part, "step": first.step, "replay": first.replay or None}
        return Finding(stage, check, subject, Status.FAIL, _describe(problems), first.value, details=details)

    def when(self) -> str:
        return f"at step{'s' * (len(self.steps) > 1)} {some(self.steps, 5)}"

    def _coarseness(self) -> tuple[Status, str]:
        ranked = coarsest(self.errors)
        coarse = any(error > COARSE_ERROR for error in self.errors.values())
        advice = f"; above {COARSE_ERROR:g}, consider keeping a layer in BF16 with layers.exclude" if coarse else ""
        return Status.WARN if coarse else Status.PASS, f"largest errors against BF16: {ranked or 'none'}{advice}"


def coarsest(errors: Mapping[str, float]) -> str:
    ranked = sorted(errors, key=errors.__getitem__, reverse=True)[:LAYERS_NAMED]
    return ", ".join(f"{name} ({errors[name]:.2g})" for name in ranked)


def _describe(problems: list[Problem]) -> str:
    first = problems[0]
    message = f"{first.layer} {first.part}, first seen at step {first.step}: {first.text}"
    parts = {problem.part for problem in problems}
    if parts < set(GEMMS):
        message += f"; not so in {' or '.join(gemm for gemm in GEMMS if gemm not in parts)}"
    if others := list(dict.fromkeys(problem.layer for problem in problems if problem.layer != first.layer)):
        message += f"; also in {some(others, LAYERS_NAMED)}"
    return message + (f". Replay it: {first.replay}" if first.replay else "")
