"""Watching a model's linear layers at chosen steps, and turning what is seen into findings."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from fp8gate.kernels.backends import Backend, DelayedState
from fp8gate.kernels.recipes import GEMMS
from fp8gate.stages.probes import state
from fp8gate.stages.probes.capture import Call, Trace, capture
from fp8gate.stages.probes.gemms import Gemm, Reading, gemms_of, read
from fp8gate.validation.findings import Finding, Status

LEAST_GAIN = 0.5
"""Against BF16. A GEMM under it has lost most of its signal, whatever its recipe declares."""
COARSE_ERROR = 0.25
"""Relative RMS against BF16. Healthy recipes give 0.02 to 0.1 in one GEMM."""
EXACT_CAST = 1e-6
"""Relative RMS error of casting a weight. FP32's own rounding gives a tenth of it, and a trained weight 0.03."""
STEPS_TO_LEAVE_GRID = 10
"""Weights that start at zero or from an FP8 checkpoint may hold only FP8 values for the first few."""
LAYERS_NAMED = 3


@dataclass(frozen=True, eq=False)
class Watched:
    """A layer's master parameters, and what the config says of it. None of this is taken from the converter."""

    weight: Tensor
    bias: Tensor | None
    fp8: bool
    shared: bool
    """Whether other modules add to the weight's gradient, so that its wgrad cannot be seen alone."""
    rounded: bool = True
    """False where FP32 stands in for BF16: in a model's own layers on a CPU, which has no autocast here."""


@dataclass(frozen=True)
class Problem:
    step: int
    layer: str
    part: str
    """A GEMM or a role."""
    text: str
    value: float | None = None
    replay: str = ""


SaveEvidence = Callable[[str, Tensor, Tensor, Tensor, Mapping[str, Tensor]], str]
"""From a failing layer's name, input, weight, output gradient and delayed scales to a command that replays them."""


class Inspector:
    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, Watched],
        backend: Backend | None,
        save: SaveEvidence | None = None,
    ) -> None:
        self.model, self.layers, self.backend, self.save = model, layers, backend, save
        self.steps: list[int] = []
        self.problems: dict[str, list[Problem]] = defaultdict(list)
        self.checked: dict[str, set[str]] = defaultdict(set)
        """By layer, the GEMMs that were seen to run as they should."""
        self.errors: dict[str, float] = defaultdict(float)
        """By FP8 layer, the largest error against BF16."""

    @contextmanager
    def watch(self, step: int, sink: Callable[[int, Mapping[str, float]], None]) -> Iterator[None]:
        """Enter this around one forward and backward pass, before the weights are updated."""
        modules = {name: self.model.get_submodule(name) for name in self.layers}
        before = {name: state.snapshot(self._state(module)) for name, module in modules.items()}
        with capture(modules, {name: layer.weight for name, layer in self.layers.items()}) as traces:
            yield
        metrics: dict[str, float] = {}
        for name in self.layers:
            seen = self._check_layer(step, name, traces.pop(name), before[name], self._state(modules[name]))
            metrics |= {f"layers/{name}/{key}": value for key, value in seen.items()}
        self.steps.append(step)
        sink(step, metrics)

    def _state(self, module: nn.Module) -> dict[str, DelayedState]:
        return self.backend.delayed_state(module) if self.backend else {}

    def _check_layer(
        self, step: int, name: str, trace: Trace, before: dict[str, DelayedState], after: dict[str, DelayedState]
    ) -> dict[str, float]:
        layer, calls = self.layers[name], trace.trained or trace.calls
        if not calls or not calls[-1].x.numel():
            return {}
        # Of a layer that is called several times, the last call is checked.
        call, weight = self._as_cast(calls[-1], layer), layer.weight.detach()
        alone = len(calls) == 1 and not layer.shared
        if call.dy is not None and layer.weight.requires_grad and trace.dweight is None:
            self.problems["masters"].append(Problem(step, name, "wgrad", "never reaches the weight that is trained"))
        scales = {role: each.scale for role, each in before.items()}

        def save() -> str:
            return self.save(name, call.x, weight, call.dy, scales) if self.save and call.dy is not None else ""

        metrics: dict[str, float] = {}
        for gemm in gemms_of(call, weight, layer.bias, trace.dweight if alone else None):
            reading = read(
                gemm,
                self.backend if layer.fp8 else None,
                scales,
                turn=len(self.steps),
                rounded=layer.rounded,
            )
            usual = reading.conforms and reading.gain >= LEAST_GAIN
            if not (usual or all(bool(each.isfinite().all()) for each in (gemm.a, gemm.b))):
                continue  # The cause lies upstream, and the stability stage reports the NaN.
            self._judge(step, name, gemm, reading, save)
            if layer.fp8:
                metrics |= {f"{gemm.name}/error": reading.error, f"{gemm.name}/gain": reading.gain, **reading.ranges}
        on_grid = metrics.get("weight/amax") and metrics["weight/cast_error"] < EXACT_CAST
        if on_grid and layer.weight.requires_grad and step >= STEPS_TO_LEAVE_GRID:
            harm = "holds only FP8 values: the master weights pass through FP8, so small updates are lost"
            self.problems["masters"].append(Problem(step, name, "weight", harm))
        if self.backend and layer.fp8 and len(calls) == 1:
            for role, tensor in {"input": call.x, "weight": weight, "gradient": call.dy}.items():
                if tensor is None or role not in before:
                    continue
                if text := state.stale(role, tensor, before[role], after[role], self.backend.recipe):
                    self.problems["scales"].append(Problem(step, name, role, text))
        return metrics

    def _as_cast(self, call: Call, layer: Watched) -> Call:
        """The call with its input as the quantiser got it."""
        under_autocast = call.y is not None and call.y.dtype != call.x.dtype
        if layer.fp8 and self.backend and self.backend.rounds_input and under_autocast:
            return replace(call, x=call.x.bfloat16())
        return call

    def _judge(self, step: int, name: str, gemm: Gemm, reading: Reading, save: Callable[[], str]) -> None:
        def note(check: str, text: str, value: float, replay: str = "") -> None:
            self.problems[check].append(Problem(step, name, gemm.name, text, value, replay))

        agreement = reading.agreement
        if reading.conforms:
            self.checked[name].add(gemm.name)
        elif agreement is None:
            how = "FP8 or worse" if reading.error > 0.01 else "another precision"
            note("audit", f"should run in BF16 but ran in {how} (error {reading.error:.2g})", reading.error)
        elif reading.in_bf16:
            note("audit", "should run in FP8 but ran in BF16", reading.error)
        else:
            note("layers", agreement.describe(), agreement.error, "" if self.problems["layers"] else save())
        if agreement is not None:
            self.errors[name] = max(self.errors[name], reading.error)
            if not reading.gain >= LEAST_GAIN:
                note("signal", f"keeps {reading.gain:.0%} of the BF16 result (limit {LEAST_GAIN:.0%})", reading.gain)

    def ran_in_fp8(self) -> list[str]:
        """The FP8 layers that were seen to conform, and never seen not to."""
        wrong = {problem.layer for check in ("layers", "audit") for problem in self.problems[check]}
        return [name for name, layer in self.layers.items() if layer.fp8 and self.checked[name] and name not in wrong]

    def findings(self, stage: str, subject: str, fp8_share: float, left_out: Mapping[str, str]) -> list[Finding]:
        """`fp8_share` is that of the GEMM FLOPs in `ran_in_fp8`. `left_out` says why layers are not judged."""

        def finding(check: str, status: Status, message: str, **fields: Any) -> Finding:
            if problems := self.problems[check]:
                first = problems[0]
                details = {"layer": first.layer, "part": first.part, "step": first.step, "replay": first.replay or None}
                return Finding(stage, check, subject, Status.FAIL, _describe(problems), first.value, details=details)
            return Finding(stage, check, subject, status, message, **fields)

        when = f"at step{'s' * (len(self.steps) > 1)} {_some([str(step) for step in self.steps], 5)}"
        if self.backend is None:
            count = sum(map(bool, self.checked.values()))
            return [finding("audit", Status.PASS if count else Status.SKIPPED, f"{count} layers ran in BF16 {when}")]
        fp8, wanted = self.ran_in_fp8(), [name for name, layer in self.layers.items() if layer.fp8]
        audit = f"{len(fp8)} of {len(self.layers)} linear layers, {fp8_share:.0%} of the GEMM FLOPs, ran in FP8"
        in_fp8 = Status.PASS if fp8 else Status.INCONCLUSIVE if self.problems["layers"] or left_out else Status.FAIL
        unseen = [f"{name} {gemm}" for name in wanted for gemm in GEMMS if gemm not in self.checked[name]]
        conform = f"fprop, dgrad and wgrad of {len(wanted)} layers match the oracle {when}"
        conform += f"; not seen: {_some(unseen, LAYERS_NAMED)}" if unseen else ""
        found = [
            finding("layers", Status.WARN if unseen else Status.PASS, conform, details={"unseen": unseen}),
            finding("audit", in_fp8, audit, value=fp8_share),
            finding("signal", *self._coarseness(), details={"errors": dict(self.errors)}),
            finding("masters", Status.PASS, "the master weights keep their precision and receive every wgrad"),
        ]
        if left_out:
            listing = _some([f"{name} ({why})" for name, why in left_out.items()], LAYERS_NAMED)
            found.append(finding("coverage", Status.WARN, f"not judged: {listing}", details={"layers": dict(left_out)}))
        if self.backend.recipe.history:
            found.append(finding("scales", Status.PASS, f"delayed scales are primed and follow their tensors {when}"))
        return found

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
        message += f"; also in {_some(others, LAYERS_NAMED)}"
    return message + (f". Replay it: {first.replay}" if first.replay else "")


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
