"""What the probes have seen of a JAX step so far, held against the order."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase

from fp8gate.kernels.recipes import Recipe
from fp8gate.stages.training.attach_jax.program.graph import Unprobed
from fp8gate.stages.training.probes.ledger import LAYERS_NAMED, Ledger, Problem
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.attestation import Order
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.stage_names import CONVERGENCE
from fp8gate.validation.wording import some


class StepLedger(Ledger):
    def __init__(self, order: Order) -> None:
        super().__init__({}, Recipe(**order.recipe) if order.recipe else None)
        self.order, self.step = order, 0
        self.unjudged: dict[str, str] = {}
        self.left_out: dict[str, str] = {}
        self.remarks: dict[str, tuple[Status, str]] = {}
        """By check, the outcome of those that only JAX has."""
        self.backends: set[str] = set()
        self.emulated = False
        self.metrics: dict[str, float] = {}
        self.flops: Counter[str] = Counter()
        """Of the latest probed step, by layer for its FP8 GEMMs. The rest stand under the empty name."""
        self.passed: dict[str, set[str]] = defaultdict(set)
        self.in_bf16: set[str] = set()

    @property
    def warming_up(self) -> bool:
        return self.recipe is not None and self.step <= self.order.bf16_steps

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Nothing in here stops the training."""
        try:
            yield
        except Unprobed as why:
            self.remarks.setdefault("probes", (Status.INCONCLUSIVE, f"step {self.step} was not judged: {why}"))
        except Exception as error:
            crash = f"a probe crashed at step {self.step}: {type(error).__name__}: {error}".partition("\n")[0]
            self.remarks.setdefault("probes", (Status.INCONCLUSIVE, crash))

    def is_selected(self, name: str) -> bool:
        included = any(fnmatchcase(name, pattern) for pattern in self.order.include)
        return included and not any(fnmatchcase(name, pattern) for pattern in self.order.exclude)

    def note(self, check: str, name: str, part: str, text: str | None) -> None:
        if text and not any((each.layer, each.part) == (name, part) for each in self.problems[check]):
            self.problems[check].append(Problem(self.step, name, part, text))

    def not_judged(self, name: str, what: str) -> None:
        self.unjudged.setdefault(name, what)

    def measure(self, name: str, values: Mapping[str, float]) -> None:
        self.metrics |= {f"layers/{name}/{key}": value for key, value in values.items()}

    @property
    def fp8_flops(self) -> float:
        return float(sum(self.flops[name] for name in self.ran_in_fp8()))

    def conclusions(self, doubts: Mapping[str, tuple[Status, str]]) -> list[Finding]:
        subject = self.order.precision or (self.recipe.name if self.recipe else BASELINE)
        remarks, found = {**doubts, **self.remarks}, []
        if self.steps:
            found = self.findings(CONVERGENCE, subject, self.fp8_flops / max(self.flops.total(), 1), self.left_out)
            found = [self._audit(each) if each.check == "audit" else each for each in found]
        elif "probes" not in remarks:
            remarks["audit"] = Status.INCONCLUSIVE, "no training step was probed: call what attach_jax returns"
        if self.unjudged:
            listing = some([f"{name} ({why})" for name, why in self.unjudged.items()], LAYERS_NAMED, "; ")
            remarks["unjudged"] = Status.INCONCLUSIVE, f"FP8 work that no check judged: {listing}"
        for check, problems in self.problems.items():
            if problems and all(each.check != check for each in found):
                first = problems[0]
                remarks[check] = Status.FAIL, f"{first.layer} {first.part}, at step {first.step}: {first.text}"
        found = [each for each in found if each.check not in remarks or each.status is Status.FAIL]
        told = {each.check for each in found}
        return found + [
            Finding(CONVERGENCE, check, subject, *each) for check, each in remarks.items() if check not in told
        ]

    def _audit(self, finding: Finding) -> Finding:
        if finding.status is Status.FAIL and not self.problems["audit"]:
            return replace(finding, status=Status.INCONCLUSIVE)
        if self.order.precision is None and self.recipe is None and finding.status is Status.PASS:
            return replace(finding, status=Status.WARN, message=f"no FP8 layer was judged; {finding.message}")
        if not self.in_bf16:
            return finding
        if not self.backends and not self.unjudged:
            cause = f"the trainer ignores the FP8 flag: asked for {finding.subject}, it ran no layer in FP8"
        else:
            cause = f"{some(sorted(self.in_bf16), LAYERS_NAMED)} left out of FP8; if that is meant, list it in exclude"
        return replace(finding, message=f"{cause}. {finding.message}")
