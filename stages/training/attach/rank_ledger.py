"""What the probes of one rank have seen so far, held against the order."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.training.attach.declared_recipe import Declared, Unprobed, departure
from fp8gate.stages.training.attach.weight_checks import Weights
from fp8gate.stages.training.probes.gemm_check import Operand, Reading, sample
from fp8gate.stages.training.probes.ledger import LAYERS_NAMED, LEAST_GAIN, Ledger, Problem
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.attestation import Order
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.stage_names import CONVERGENCE
from fp8gate.validation.wording import some

FP8_MULTIPLE = 16
"""Tensor cores take only widths that divide by this, so converters leave other layers in BF16."""


class Account(Ledger):
    def __init__(self, order: Order) -> None:
        super().__init__({}, Recipe(**order.recipe) if order.recipe else None)
        self.order, self.step = order, 0
        self.weights = Weights()
        self.left_out: dict[str, str] = {}
        """FP8 work, or what may be such, that was not judged, with the reason."""
        self.crashes: list[str] = []
        self.backends: set[str] = set()
        self.emulated = False
        self.metrics: dict[str, float] = {}
        """Of the step under way."""
        self.flops: Counter[str] = Counter()
        """Of one forward pass, by layer; the rest stand under the empty name."""
        self._in_bf16: set[str] = set()
        self._unprimed: list[str] = []

    @property
    def warming_up(self) -> bool:
        return self.recipe is not None and self.step <= self.order.bf16_steps

    @contextmanager
    def probing(self, name: str) -> Iterator[None]:
        """Nothing in here is seen by autograd or by a recompute policy, and nothing in here stops the training."""
        try:
            with (
                torch.no_grad(),
                _disable_current_modes(),
                torch.autocast("cpu", enabled=False),
                torch.autocast("cuda" if torch.cuda.is_initialized() else "cpu", enabled=False),
            ):
                yield
        except Unprobed as why:
            self.left_out[name] = str(why)
        except Exception as error:
            self.crashes.append(f"{name} at step {self.step}: {type(error).__name__}: {error}".partition("\n")[0])

    def is_selected(self, name: str) -> bool:
        included = any(fnmatchcase(name, pattern) for pattern in self.order.include)
        return included and not any(fnmatchcase(name, pattern) for pattern in self.order.exclude)

    def expects_fp8(self, name: str, shape: tuple[int, ...], declared: Declared | None) -> bool:
        """Whether this layer should run in FP8 at this step."""
        if self.order.precision is None:
            wanted = declared is not None
            if declared and not self.recipe:
                self.recipe, self.steps = declared.recipe, []
        else:
            wanted = self.recipe is not None and self.is_selected(name)
        if self.warming_up:
            return False
        if wanted and declared is None and any(side % FP8_MULTIPLE for side in shape):
            wanted, self.left_out[name] = False, f"in BF16: {shape[0]} x {shape[1]} does not divide by {FP8_MULTIPLE}"
        if self.wanted.get(name, wanted) != wanted:
            self.checked[name].clear()
        self.wanted[name] = wanted
        if wanted and declared and self.order.recipe and self.recipe:
            self.note("audit", name, "recipe", departure(declared.recipe, self.recipe))
        return wanted

    def rows(self, count: int) -> slice:
        """The rows of a GEMM's first operand that this step looks at."""
        return sample(count, len(self.steps))

    def columns(self, count: int) -> slice:
        return sample(count, len(self.steps), least_stride=1)

    def note(self, check: str, name: str, part: str, text: str | None) -> None:
        if text:
            self.problems[check].append(Problem(self.step, name, part, text))

    def record(
        self, name: str, gemm: str, reading: Reading, operands: tuple[Operand, Operand], by: Declared | None
    ) -> None:
        usual = reading.conforms and reading.gain >= LEAST_GAIN
        if not (usual or all(bool(each.source.isfinite().all()) for each in operands)):
            return  # The cause lies upstream, and the loss shows it.
        if self.warming_up and reading.conforms:
            return
        if by and reading.agreement:
            if not reading.conforms and reading.in_bf16:
                self._in_bf16.add(name)
            else:
                self.backends.add(by.backend)
                self.emulated |= by.emulated
            self.measure(name, {f"{gemm}/error": reading.error, f"{gemm}/gain": reading.gain})
        first_delayed = by and by.backend == "te" and by.recipe.history and self.step == self.order.bf16_steps + 1
        if first_delayed and reading.conforms and not usual:
            self._unprimed.append(f"{name} {gemm} keeps {reading.gain:.0%} of the BF16 result at step {self.step}")
        else:
            self.judge(self.step, name, gemm, reading)

    def ran_in(self, name: str, gemm: str, *, fp8: bool, expected: bool) -> None:
        """For a GEMM whose operands' types show a precision that needs no further check."""
        if fp8 != expected:
            self._in_bf16.update([name] * expected)
            wrong = "should run in FP8 but ran in BF16" if expected else "should run in BF16 but ran in FP8"
            self.note("audit", name, gemm, wrong)
        elif not self.warming_up:
            self.checked[name].add(gemm)

    def measure(self, name: str, values: Mapping[str, float]) -> None:
        self.metrics |= {f"layers/{name}/{key}": value for key, value in values.items()}

    def got_gradient(self, name: str, dweight: Tensor) -> None:
        if dweight.any():
            self.weights.got_gradient.add(name)

    @property
    def fp8_flops(self) -> float:
        """Without the layers of which a GEMM could not be probed, or whose module could not."""
        whole = (name for name in self.ran_in_fp8() if self.left_out.keys().isdisjoint((name, name.rpartition(".")[0])))
        return float(sum(self.flops[name] for name in whole))

    def conclusions(self) -> list[Finding]:
        subject = self.order.precision or (self.recipe.name if self.recipe else BASELINE)

        def finding(check: str, status: Status, message: str) -> Finding:
            return Finding(CONVERGENCE, check, subject, status, message)

        if self.steps:
            share = self.fp8_flops / max(self.flops.total(), 1)
            found = [self._with_cause(each) for each in self.findings(CONVERGENCE, subject, share, self.left_out)]
        else:
            advice = "attach the module that the loop calls, after wrapping it, and step a torch optimiser"
            found = [finding("audit", Status.INCONCLUSIVE, f"no training step was probed: {advice}")]
        if self._unprimed:
            cause = "Transformer Engine takes its first delayed step at scale 1"
            found.append(finding("priming", Status.WARN, f"{self._unprimed[0]}: {cause}"))
        if self.crashes:
            found.append(finding("probes", Status.INCONCLUSIVE, f"a probe crashed, in {self.crashes[0]}"))
        return found

    def _with_cause(self, finding: Finding) -> Finding:
        if finding.check != "audit":
            return finding
        if self.order.precision is None and self.recipe is None:
            return replace(finding, status=Status.WARN, message=f"no layer is set up for FP8; {finding.message}")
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
