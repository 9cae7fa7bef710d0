"""Whole training steps in each precision, timed in turns on one model."""

import copy
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fp8gate.kernels.backends import Backend
from fp8gate.stages.throughput import production_width
from fp8gate.stages.throughput.memory import peak_bytes
from fp8gate.stages.throughput.time_split import Split, explain, kernel_seconds, split_of
from fp8gate.stages.throughput.timing import eager_samples
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.precision import Conversion
from fp8gate.stages.training.probes.flops import flop_shares
from fp8gate.stages.training.trainer import Trainer, blocks_of
from fp8gate.stages.training.workload import open_workload
from fp8gate.validation.arms import BASELINE, Sink
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status
from fp8gate.validation.rules.speed import UNKNOWN, Timing, describe_rates, judge_speed, log_speedup, step_key
from fp8gate.validation.stage_names import THROUGHPUT

WARM_UP_STEPS = 3
"""Untimed: they compile kernels and fill the allocator's cache."""
PROFILED_STEPS = 2
EAGER_BASELINE = f"{BASELINE}, eager"


@dataclass(frozen=True, eq=False)
class Contender:
    trainer: Trainer
    conversion: Conversion | None
    compiled: bool

    def take_the_model(self) -> None:
        self.trainer.precision.use(self.conversion)

    def step(self) -> None:
        with torch.compiler.set_stance("default") if self.compiled else nullcontext():
            self.trainer.step()


def measure_speed(engine: LocalEngine, sink: Sink, recipes: Sequence[str]) -> list[Finding]:
    """A job for `LocalEngine.run`."""
    config, backends, shape = engine.config, [engine.backends[name] for name in recipes], ""
    compiled = config.throughput.compile
    if decoder := production_width.shape_to_time(config, on_fp8_hardware=not any(each.emulated for each in backends)):
        config, engine = production_width.widened(config, decoder), copy.copy(engine)
        engine.workload = open_workload(config, engine.device, production_width.random_source(config))
        shape = production_width.describe(config)
        if compiled is None:
            # The compiler cannot follow ZeRO's hooks, the experts' routing or a library's own recomputation.
            plain = (config.engine.kind, config.model.kind, config.train.recompute) == ("torch", "llama", False)
            compiled = plain and engine.device.type == "cuda"
    try:
        with engine.trainer(config, seed=config.parity.planned_seeds[0], backend=None) as trainer:
            return measure_throughput(trainer, backends, shape, compiled=bool(compiled))
    except torch.OutOfMemoryError as error:
        if not shape:
            raise
        raise CannotJudge(f"{shape} does not fit into this GPU; set throughput.model=own") from error
    finally:
        torch.cuda.empty_cache()


def measure_throughput(
    trainer: Trainer, backends: Sequence[Backend], shape: str = "", *, compiled: bool = False
) -> list[Finding]:
    """`trainer` is a baseline's. Each step includes quantisation, the backward pass and the optimiser.

    `shape` describes the model if it is not the one that the arms train.
    """
    # The weights stay as they are, so every contender meets the same numbers.
    trainer.peak_rates = [0.0 for _ in trainer.peak_rates]
    contenders = {BASELINE: Contender(trainer, None, compiled)}
    for backend in backends:
        trainer.precision.use(None)
        contenders[backend.recipe.name] = Contender(trainer, trainer.switch(backend), compiled)
    if compiled:
        contenders[EAGER_BASELINE] = Contender(trainer, None, False)
    with _compiling(trainer, contenders) if compiled else nullcontext():
        findings = _compare(trainer, contenders, backends)
    for backend in backends:
        backend.close()
    timed = f"{shape or 'the whole model'}, compiled" if compiled else shape
    details = {"timed": timed, "step_key": step_key(timed)} if timed else {}
    ending = f"; timed: {timed}" * bool(timed)
    return [replace(each, message=each.message + ending, details=each.details | details) for each in findings]


@contextmanager
def _compiling(trainer: Trainer, contenders: Mapping[str, Contender]) -> Iterator[None]:
    """In here, the model's blocks run compiled in the steps of a compiled contender, and eagerly at all other times."""
    for conversion in filter(None, (each.conversion for each in contenders.values())):
        for layer in (conversion.layers | conversion.attention).values() if conversion.backend.name == "te" else ():
            # Transformer Engine's layers run as they do in the arms, and all between them is compiled.
            layer.forward = torch.compiler.disable(layer.forward)
    for block in blocks_of(trainer.model) or [trainer.model]:
        block.compile(dynamic=False)
    try:
        # Every contender compiles the same functions anew.
        with torch._dynamo.config.patch(recompile_limit=8 * len(contenders)), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.compiler.reset()


def _compare(trainer: Trainer, contenders: dict[str, Contender], backends: Sequence[Backend]) -> list[Finding]:
    settings = trainer.config.throughput
    memory = {name: _warm_up(each) for name, each in contenders.items()}
    seconds = eager_samples(
        {name: each.step for name, each in contenders.items()},
        trainer.device,
        rounds=settings.rounds,
        launches=settings.steps,
        before=lambda name: contenders[name].take_the_model(),
    )
    fastest = min({BASELINE, EAGER_BASELINE} & set(seconds), key=lambda name: statistics.median(seconds[name]))

    def rates(name: str) -> dict[str, float]:
        step = statistics.median(seconds[name])
        tokens = trainer.workload.tokens_per_step
        return {"step_seconds": step, "tokens_per_second": tokens / step, "peak_bytes": memory[name]}

    def split(name: str) -> Split | None:
        contenders[name].take_the_model()
        kernels = kernel_seconds(contenders[name].step, trainer.device, PROFILED_STEPS)
        return split_of(kernels, statistics.median(seconds[name]))

    def recorded(finding: Finding, name: str) -> Finding:
        """With what a later commit's flow needs to compare itself with this one."""
        return replace(finding, details=finding.details | asdict(Timing.of(seconds[name])))

    message = describe_rates(rates(fastest)) + "; BF16 is faster eager, so that is used" * (fastest != BASELINE)
    findings = [recorded(Finding(THROUGHPUT, "speed", BASELINE, Status.PASS, message, details=rates(fastest)), fastest)]
    in_bf16 = None if all(backend.emulated for backend in backends) else split(fastest)
    for backend in backends:
        name, cause, parts = backend.recipe.name, UNKNOWN, {}
        # Every rank must take these steps, whatever its own profiler sees.
        own, share = (None, 1.0) if backend.emulated else (split(name), _converted_share(trainer))
        if in_bf16 and own and (cause := explain(in_bf16, own, share)) != UNKNOWN:
            parts = {f"{kind}_seconds": spent for kind, spent in asdict(own).items()}
            parts["quantisation_seconds"] = own.quantisation(in_bf16)
        ratio = log_speedup(seconds[fastest], seconds[name])
        speed = judge_speed(name, ratio, rates(name) | parts, backend.emulated, settings.least_speedup, cause)
        findings.append(recorded(speed, name))
    return findings


def _warm_up(contender: Contender) -> int:
    """Returns the peak bytes of a warm step."""
    trainer = contender.trainer
    contender.take_the_model()
    try:
        for _ in range(WARM_UP_STEPS):
            contender.step()
    except torch._dynamo.exc.TorchDynamoException as error:
        cause = str(error).strip().partition("\n")[0]
        raise CannotJudge(f"the model cannot be compiled here ({cause}); set throughput.compile=false") from error
    resident = tree_leaves([list(trainer.model.parameters()), list(trainer.optimiser.state.values())])
    # On a CPU the tensors are counted one by one, which only an eager step allows.
    step = contender.step if trainer.device.type == "cuda" else trainer.step
    return peak_bytes(step, trainer.device, (each for each in resident if isinstance(each, Tensor)))


def _converted_share(trainer: Trainer) -> float:
    """Of the linear layers' FLOPs, those that now run in FP8."""
    active = trainer.precision.active
    with trainer.whole(), trainer.precision.in_bf16(), trainer.evaluating():
        shares = flop_shares(trainer.precision.bf16, lambda: trainer.loss(trainer.micro_batches()[0]))
    converted = sum(shares.get(name, 0.0) for name in (active.layers if active else ()))
    return converted / sum(shares.values()) if converted else 1.0
