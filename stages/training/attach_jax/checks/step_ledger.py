"""What the probes have seen of a JAX step so far. The findings are worded and ranked as those of a torch model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fp8gate.stages.training.attach_jax.program.graph import Unprobed
from fp8gate.stages.training.probes.model_ledger import Expectation, ModelLedger
from fp8gate.validation.attestation import Order
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.stage_names import CONVERGENCE


class StepLedger(ModelLedger):
    """Its `flops` are those of the latest probed step, by layer for its FP8 GEMMs alone."""

    def __init__(self, order: Order, *, any_flavour: bool) -> None:
        cure = "name it in probes.accept" if order.steps else "name it in attach_jax's `accept`"
        super().__init__(Expectation(order=order, cure=cure))
        self.any_flavour = any_flavour
        """Whether the first FP8 cast is still to choose the flavour, since a recipe's name does not."""
        self.remarks: dict[str, tuple[Status, str]] = {}
        """By check, an outcome that is no failure."""

    def begin(self, step: int) -> None:
        self.step, self.warming_up = step, self.order.recipe is not None and step <= self.order.bf16_steps

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Nothing in here stops the training."""
        try:
            yield
        except Unprobed as why:
            self.remarks.setdefault("tracing", (Status.INCONCLUSIVE, f"step {self.step} was not judged: {why}"))
        except Exception as error:
            self.crashed("the step", error)

    def left_out_of_fp8(self, name: str, gemm: str, precision: str) -> None:
        self._in_bf16.add(name)
        self.note("audit", name, gemm, f"should run in FP8 but ran in {precision}")

    def ran_outside_fp8(self, name: str, gemm: str, precision: str) -> None:
        """As it should."""
        self.checked[name].add(gemm)
        if gemm == "fprop":
            self._precisions[precision].add(name)

    @property
    def fp8_flops(self) -> float:
        return float(sum(self.flops[name] for name in self.ran_in_fp8()))

    def report(self, doubts: Mapping[str, tuple[Status, str]]) -> list[Finding]:
        """Remarks and `doubts` replace the findings of their checks, unless those fail."""
        remarks, found = {**doubts, **self.remarks}, self.conclusions(CONVERGENCE)
        if not self.steps:
            found = [each for each in found if each.check != "audit" or each.status is Status.FAIL]
            if not (found or remarks):
                remarks["audit"] = Status.INCONCLUSIVE, "no training step was probed: call what attach_jax returns"
        found = [each for each in found if each.check not in remarks or each.status is Status.FAIL]
        failed = {each.check for each in found}
        return found + [
            Finding(CONVERGENCE, at, self.subject, *each) for at, each in remarks.items() if at not in failed
        ]
