"""What the probes of one rank have seen of a torch model so far, held against what was asked for."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fp8gate.kernels.recipes import GEMMS, Recipe
from fp8gate.stages.training.probes.gemm_check import Operand, Reading
from fp8gate.stages.training.probes.ledger import LAYERS_NAMED, LEAST_GAIN, Ledger, Problem
from fp8gate.stages.training.probes.taps.declared_recipe import Declared, departure
from fp8gate.stages.training.probes.taps.weight_checks import Weights
from fp8gate.stages.training.probes.tensors import Unprobed, all_finite
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.attestation import ACCEPTED, UNJUDGED, Order
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.wording import some

FP8_MULTIPLE = 16
"""Tensor cores take only widths that divide by this, so converters leave other layers in BF16."""
CLAIMS = {
    "gradients": "the gradients that {count} modules give their parameters and inputs follow from their forward passes",
    "gradient_sums": "the optimiser is given the sum of the gradients of {count} parameters, up to one factor",
    "update": "the updates of {count} parameters follow the optimiser's rule, worked out again in FP64",
    "compiled": "{count} GEMMs and gradients of compiled code were checked as it ran",
    "attention": "{count} attention modules are within what their formats' roundings explain",
    "shared_scales": "the shards of {count} layers take their scales from the amax over the ranks that share them",
    "rank_sums": "the reduced results of {count} layers are the sums of their ranks' parts",
    "replicas": "the replicas of {count} parameters are equal, bit for bit",
}
"""By check, what passing it means."""

SaveLayer = Callable[[str, Tensor, Tensor, Tensor, Mapping[str, Tensor]], str]
"""From a failing layer's name, input, weight, output gradient and delayed scales to a command that replays them."""


@dataclass(frozen=True, kw_only=True)
class Expectation:
    order: Order
    layers: Mapping[str, Declared | None] | None = None
    """fp8gate's own loop names the linear layers, with what each must run, and None for BF16. None of this is taken
    from the converter. Otherwise each layer's own configuration is read."""
    cure: str = "name it in probes.accept"
    """How a user accepts a place."""
    save: SaveLayer | None = None


class ModelLedger(Ledger):
    def __init__(self, expectation: Expectation) -> None:
        self.expectation, self.order = expectation, expectation.order
        super().__init__({}, Recipe(**self.order.recipe) if self.order.recipe else None)
        self.step, self.turn, self.warming_up = 0, 0, False
        """The step under way; a count that moves the samples on; and whether a candidate must still run in BF16."""
        self.weights = Weights()
        self.left_out: dict[str, str] = {}
        """Layers and parts of them that are not judged, with the reason. FP8 that ran in them is in `unjudged`."""
        self.unjudged: dict[str, str] = {}
        """By module, FP8 work that no check judged."""
        self.accepted: dict[str, str] = {}
        self.passed: dict[str, set[str]] = defaultdict(set)
        self.doubts: dict[str, dict[str, str]] = defaultdict(dict)
        """By check, the places that it held to its rule, and those that it could not."""
        self.calls: dict[str, int] = {}
        """By module, how many of its calls were differentiated in the last probed step."""
        self.crashes: list[str] = []
        self.backends: set[str] = set()
        self.emulated = False
        self.metrics: dict[str, float] = {}
        """Of the step under way."""
        self.flops: Counter[str] = Counter()
        """Of the probed forward passes, by layer; the rest stand under the empty name."""
        self._gemms_in_fp8: dict[str, int] = {}
        self._precisions: dict[str, set[str]] = defaultdict(set)
        self._in_bf16: set[str] = set()
        self._unprimed: list[str] = []

    @property
    def subject(self) -> str:
        return self.order.precision or (self.recipe.name if self.recipe else BASELINE)

    @contextmanager
    def probing(self, name: str) -> Iterator[None]:
        """Nothing in here is seen by autograd or by a dispatch mode, and nothing in here stops the training."""
        try:
            with torch.no_grad(), _disable_current_modes(), torch._C._DisableAutocast():
                yield
        except Unprobed as why:
            self.left_out[name] = str(why)
        except Exception as error:
            self.crashed(name, error)

    def crashed(self, name: str, error: Exception) -> None:
        if len(self.crashes) < LAYERS_NAMED:
            self.crashes.append(f"{name} at step {self.step}: {type(error).__name__}: {error}".partition("\n")[0])

    def is_selected(self, name: str) -> bool:
        included = any(fnmatchcase(name, pattern) for pattern in self.order.include)
        return included and not any(fnmatchcase(name, pattern) for pattern in self.order.exclude)

    def is_wanted(self, name: str) -> bool:
        """Whether the order asks for this layer in FP8."""
        if (layers := self.expectation.layers) is not None and name in layers:
            return layers[name] is not None
        return self.order.recipe is not None and self.is_selected(name)

    def expects_fp8(self, name: str, shape: tuple[int, ...], declared: Declared | None) -> bool:
        """Whether this layer should run in FP8 at this step."""
        wanted = self.is_wanted(name) if self.order.precision else declared is not None
        if declared and not (self.order.precision or self.recipe):
            self.recipe, self.steps = declared.recipe, []
        if self.warming_up:
            return False
        if wanted and declared is None and any(side % FP8_MULTIPLE for side in shape):
            wanted, self.left_out[name] = False, f"in BF16: {shape[0]} x {shape[1]} does not divide by {FP8_MULTIPLE}"
        if self.wanted.get(name, wanted) != wanted:
            self.checked[name].clear()
        self.wanted[name] = wanted
        if wanted and declared:
            self._gemms_in_fp8[name] = sum(map(declared.recipe.in_fp8, GEMMS))
            if self.order.recipe and self.recipe:
                self.note("audit", name, "recipe", departure(declared, self.recipe))
        return wanted

    def note(self, check: str, name: str, part: str, text: str | None, step: int | None = None) -> None:
        """A problem, unless `text` is None. Only its first sighting in a place is kept."""
        if text and not any((each.layer, each.part) == (name, part) for each in self.problems[check]):
            self.problems[check].append(Problem(self.step if step is None else step, name, part, text))

    def note_unless_accepted(self, check: str, name: str, part: str, text: str, step: int | None = None) -> None:
        """For a gradient that a trainer might change on purpose."""
        if self.is_accepted(name):
            self.accepted.setdefault(name, f"its {part} {text}")
        else:
            self.note(check, name, part, f"{text}. If that is meant, {self.expectation.cure}", step)

    def not_judged(self, name: str, what: str) -> None:
        """FP8 work ran in this module, or may have, and no check saw whether it is right."""
        (self.accepted if self.is_accepted(name) else self.unjudged).setdefault(name, what)

    def is_accepted(self, name: str) -> bool:
        return any(fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*") for each in self.order.accept)

    def record(
        self,
        name: str,
        gemm: str,
        reading: Reading,
        operands: tuple[Operand, Operand],
        by: Declared | None,
        save: Callable[[], str] = str,
        wholes: tuple[Tensor, ...] = (),
    ) -> None:
        """`wholes` are what the operands sample. One NaN anywhere in them may spoil a scale, and so the sample."""
        usual = reading.conforms and reading.gain >= LEAST_GAIN
        if not (usual or all_finite(*(each.source for each in operands), *wholes)):
            return  # The cause lies upstream, or the trainer will skip this step.
        if reading.conforms and reading.agreement is None and gemm == "fprop":
            self._ran_in_16_bits_or_more(name, reading.precision)
        if self.warming_up and reading.conforms:
            return
        if by and reading.agreement:
            if not reading.conforms and reading.in_bf16:
                self._in_bf16.add(name)
            else:
                self.backends.add(by.backend)
                self.emulated |= by.emulated
            self.measure(name, {f"{gemm}/error": reading.error, f"{gemm}/gain": reading.gain})
        first_delayed = by and by.backend == "te" and by.recipe.history and not self.steps
        if first_delayed and reading.conforms and not usual and self.expectation.layers is None:
            self._unprimed.append(f"{name} {gemm} keeps {reading.gain:.0%} of the BF16 result at step {self.step}")
        else:
            self.judge(self.step, name, gemm, reading, save)

    def _ran_in_16_bits_or_more(self, name: str, precision: str) -> None:
        if not self.warming_up:
            self._precisions[precision].add(name)
        if precision == "FP16" and self.order.precision == BASELINE:
            self.note("audit", name, "fprop", "should run in BF16 but ran in FP16")

    def ran_in(self, name: str, gemm: str, *, fp8: bool, expected: bool, dtype: torch.dtype) -> None:
        """For a GEMM whose operands' types show a precision that needs no further check."""
        if fp8 != expected:
            self._in_bf16.update([name] * expected)
            wrong = "should run in FP8 but ran in BF16" if expected else "should run in BF16 but ran in FP8"
            self.note("audit", name, gemm, wrong)
            return
        if gemm == "fprop" and not fp8:
            self._ran_in_16_bits_or_more(name, {torch.float16: "FP16", torch.float32: "FP32"}.get(dtype, "BF16"))
        if not self.warming_up:
            self.checked[name].add(gemm)

    def measure(self, name: str, values: Mapping[str, float]) -> None:
        """A step's telemetry is that of each layer's first call."""
        self.metrics = {f"layers/{name}/{key}": value for key, value in values.items()} | self.metrics

    @property
    def fp8_flops(self) -> float:
        """Without the layers in which, or in whose module, some FP8 work was not judged."""
        spoilt = {*self.unjudged, *self.accepted, *self.left_out}
        whole = (name for name in self.ran_in_fp8() if spoilt.isdisjoint((name, name.rpartition(".")[0])))
        return sum(self.flops[name] * self._gemms_in_fp8.get(name, len(GEMMS)) for name in whole) / len(GEMMS)

    @property
    def fp8_share(self) -> float:
        return self.fp8_flops / max(self.flops.total(), 1)

    def conclusions(self, stage: str) -> list[Finding]:
        def finding(check: str, status: Status, message: str, **details: object) -> Finding:
            return Finding(stage, check, self.subject, status, message, details=details)

        if self.steps:
            left_out = {name: why for name, why in self.left_out.items() if name not in self.unjudged | self.accepted}
            found = self.findings(stage, self.subject, self.fp8_share, left_out)
            found = [self._audit(each) if each.check == "audit" else each for each in found]
            found = [each for each in found if each.check != "scales" or self.passed["scales"]]
        else:
            advice = "attach the module that the loop calls, after wrapping it, and step a torch optimiser"
            found = [finding("audit", Status.INCONCLUSIVE, f"no training step was probed: {advice}")]
        for check, claim in CLAIMS.items():
            passed = self.passed[check]
            doubts = {name: why for name, why in self.doubts[check].items() if name not in passed}
            parts = [claim.format(count=len(passed))] * bool(passed) + [f"not judged: {_listing(doubts)}"] * bool(
                doubts
            )
            if parts:
                found.append(finding(check, Status.WARN if doubts else Status.PASS, "; ".join(parts), places=doubts))
        failures = {check: self.failure(stage, check, self.subject) for check in list(self.problems)}
        found = [each for each in found if each.status is Status.FAIL or not failures.get(each.check)]
        found += [failure for check, failure in failures.items() if failure and check not in {f.check for f in found}]
        asked = self.order.attention or (self.order.recipe and self.order.recipe.get("attention") == "fp8")
        if asked and self.steps and not any(each.check == "attention" for each in found) and not self.accepted:
            cure = "name the module that takes q, k and v in probes.attention, or in attach's `attention`"
            found.append(finding("attention", Status.INCONCLUSIVE, f"no FP8 attention was judged; {cure}"))
        if self.unjudged:
            cure = f"Use a layer that the probes know, or to go without a check {self.expectation.cure}"
            message = f"FP8 work that no check judged: {_listing(self.unjudged)}. {cure}"
            found.append(finding(UNJUDGED, Status.INCONCLUSIVE, message, places=dict(self.unjudged)))
        if self.accepted:
            message = f"accepted without a check: {_listing(self.accepted)}"
            found.append(finding(ACCEPTED, Status.WARN, message, places=dict(self.accepted)))
        if self._unprimed:
            cause = "Transformer Engine takes its first delayed step at scale 1"
            found.append(finding("priming", Status.WARN, f"{self._unprimed[0]}: {cause}"))
        if self.crashes:
            found.append(finding("probes", Status.INCONCLUSIVE, f"a probe crashed, in {self.crashes[0]}"))
        return found

    def _audit(self, finding: Finding) -> Finding:
        """With its cause, and with the precision that a run without FP8 really had."""
        unseen = bool(self.unjudged or self.accepted)
        saw_nothing = finding.status is not Status.PASS and not (self.problems["audit"] or self.problems["layers"])
        if saw_nothing and (unseen or self.crashes):
            return replace(finding, status=Status.INCONCLUSIVE if self.unjudged or self.crashes else Status.WARN)
        if self.recipe is None and finding.status is Status.PASS:
            counts = " and ".join(f"{len(names)} layers ran in {kind}" for kind, names in self._precisions.items())
            finding = replace(finding, message=f"{counts} {self.when()}") if counts else finding
            if self.order.precision and len(self._precisions.get("FP32", ())) > len(self._precisions.get("BF16", ())):
                warning = "this is an FP32 baseline, which is slower than BF16 and so flatters the speed-up"
                return replace(finding, status=Status.WARN, message=f"{finding.message}: {warning}")
            if self.order.precision is None:
                found = "no FP8 layer was judged" if unseen else "no layer is set up for FP8"
                return replace(finding, status=Status.WARN, message=f"{found}; {finding.message}")
        if not self._in_bf16:
            return finding
        if not self.backends:
            cause = f"the trainer ignores the FP8 flag: asked for {finding.subject}, it ran no layer in FP8"
        else:
            cause = (
                f"the converter skipped {len(self._in_bf16)} of {sum(self.wanted.values())} layers, in part or whole "
                f"({some(sorted(self._in_bf16), LAYERS_NAMED)}); if it is meant to, list them in layers.exclude"
            )
        return replace(finding, message=f"{cause}. {finding.message}")


def _listing(places: Mapping[str, str]) -> str:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name, why in places.items():
        by_reason[why].append(name)
    return some((f"{some(names, LAYERS_NAMED)} ({why})" for why, names in by_reason.items()), LAYERS_NAMED, "; ")
