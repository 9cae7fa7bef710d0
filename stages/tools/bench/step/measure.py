"""Times a block or a whole training step in each precision, in turns, with quantisation and Python included."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn

from fp8gate.kernels.backends import Backend, Unsupported, open_backend
from fp8gate.kernels.recipes import RECIPES
from fp8gate.stages.throughput import time_split
from fp8gate.stages.throughput.measure import WARM_UP_STEPS
from fp8gate.stages.throughput.memory import peak_bytes
from fp8gate.stages.throughput.timing import clock, eager_samples
from fp8gate.stages.tools.bench.step import models
from fp8gate.stages.tools.bench.step.cases import BACKEND_OF, Case, Contender, Point, Rates
from fp8gate.stages.training.probes.gemm_check import error_and_gain

TURN_SECONDS = 0.1
"""The least that a GPU contender runs in a turn, so that the clock follows its own power draw."""
MOST_LAUNCHES = 20
SAMPLED = 2**18
"""About how many values of each weight gradient are compared with BF16's."""


def open_contender(contender: Contender, case: Case, device: torch.device) -> Backend:
    """Raises `Unsupported` if it cannot run this case."""
    backend = open_backend(BACKEND_OF[contender.backend], RECIPES[contender.recipe], device)
    shape = case.shape
    if any(side % backend.multiple for side in (case.tokens, shape.width, shape.qkv_width, shape.ffn_width)):
        raise Unsupported(f"{contender} needs widths and a token count that divide by {backend.multiple}")
    return backend


@dataclass(frozen=True, eq=False)
class Runner:
    """One contender's step."""

    model: nn.Module
    backend: Backend | None
    inputs: Tensor
    gradient: Tensor | None
    update: Callable[[], None] | None

    def forward(self) -> Tensor:
        self.clear()
        mixed = self.update is not None and self.inputs.is_cuda
        with (
            torch.autocast(self.inputs.device.type, torch.bfloat16, enabled=mixed),
            self.backend.autocast() if self.backend else nullcontext(),
        ):
            output: Tensor = self.model(self.inputs)
        return output

    def __call__(self) -> None:
        self.forward().backward(self.gradient)
        if self.update:
            self.update()

    def clear(self) -> None:
        self.model.zero_grad()
        self.inputs.grad = None


def runners_for(
    case: Case, backends: Mapping[Contender, Backend | None], device: torch.device
) -> dict[Contender, Runner]:
    """Contenders share their weights, except that te.TransformerLayer has its own. A CPU computes in FP32."""
    torch.manual_seed(0)
    dtype, shape = torch.bfloat16 if device.type == "cuda" else torch.float32, case.shape
    gradient = None
    if case.whole:
        inputs = torch.randint(shape.vocabulary, (case.batch, case.sequence + 1), device=device)
    else:
        inputs, gradient = (torch.randn(case.batch, case.sequence, shape.width, device=device).to(dtype) for _ in "xy")
        inputs.requires_grad_()
    masters: dict[bool, tuple[nn.Module, Callable[[], None] | None]] = {}
    runners = {}
    for contender, backend in backends.items():
        own = contender.backend == "te-layer"
        block = models.transformer_engine_block if own else models.Block

        def build(block: Callable[..., nn.Module] = block) -> nn.Module:
            with device:
                return models.Whole(shape, block, dtype) if case.whole else block(shape).to(dtype)

        if own not in masters:
            model = build()
            masters[own] = model, models.updater(list(model.parameters())) if case.whole else None
        master, update = masters[own]
        if own:
            # Its modules keep a recipe's state, so each recipe gets new ones.
            model = build()
            for name, parameter in master.named_parameters():
                path, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(path), leaf, parameter)
        else:
            fuses, compiled = contender.backend == "native-swiglu", contender.mode == "compiled"
            model = models.twin(master, backend, fuses_swiglu=fuses, compiled=compiled)
        runners[contender] = Runner(model, backend, inputs, gradient, update)
    return runners


def measure(
    case: Case,
    candidates: Mapping[Contender, Backend],
    baselines: Sequence[Contender],
    device: torch.device,
    rounds: int,
    say: Callable[[str], object] = lambda _: None,
) -> tuple[list[Point], dict[Contender, dict[str, float]]]:
    """Also returns each contender's seconds by kernel. `baselines` must hold that of every candidate."""
    runners = runners_for(case, {**dict.fromkeys(baselines), **candidates}, device)
    # Every contender compiles the same function anew.
    with torch._dynamo.config.patch(recompile_limit=8 + 2 * len(runners)):
        for contender, runner in runners.items():
            say(f"warming up {contender}")
            for _ in range(WARM_UP_STEPS):
                runner()
    say("timing")
    alone = {contender: _Alone(runner, device) for contender, runner in runners.items()}
    shortest = min(each.seconds for each in alone.values())
    launches = min(MOST_LAUNCHES, 1 + int(TURN_SECONDS / shortest)) if device.type == "cuda" else 1
    samples = eager_samples({str(key): each for key, each in runners.items()}, device, rounds=rounds, launches=launches)
    points, kernels = [], {}
    for contender, runner in runners.items():
        say(f"profiling {contender}")
        own, seconds = alone[contender], statistics.median(samples[str(contender)])
        kernels[contender] = time_split.kernel_seconds(runner, device, launches + 1)
        split = time_split.split_of(kernels[contender], seconds)
        pairs = zip(own.gradients, alone[contender.baseline].gradients, strict=True)
        errors = torch.tensor([error_and_gain(*each)[0] for each in pairs])
        points.append(
            Point(
                **asdict(contender),
                emulated=bool(runner.backend and runner.backend.emulated),
                seconds=seconds,
                samples=samples[str(contender)],
                host_seconds=own.host_seconds,
                split=asdict(split) if split else None,
                peak_bytes=own.peak_bytes,
                saved_bytes=own.saved_bytes,
                error=float(errors.max()),
            )
        )
    for backend in candidates.values():
        backend.close()
    return points, kernels


class _Alone:
    """What is measured of a warm contender outside the turns. Memory leaves out what its rivals hold."""

    def __init__(self, runner: Runner, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        weights = list(runner.model.parameters())
        resident = sum(each.nbytes for each in weights) * (3 if runner.update else 1)
        runner.clear()
        before = torch.cuda.memory_allocated(device) if on_gpu else 0
        output = runner.forward()
        self.saved_bytes = torch.cuda.memory_allocated(device) - before if on_gpu else None
        output.backward(runner.gradient)
        del output
        self.gradients = [
            each.grad.flatten()[:: each.numel() // SAMPLED | 1].clone()
            for each in weights
            if each.ndim == 2 and each.grad is not None
        ]
        runner.clear()
        before = torch.cuda.memory_allocated(device) if on_gpu else 0
        self.peak_bytes = resident + peak_bytes(runner, device, ()) - before
        times = []
        for _ in range(WARM_UP_STEPS):
            started = clock(device)
            runner()
            times.append((time.perf_counter() - started, clock(device) - started))
        self.host_seconds, self.seconds = map(min, zip(*times, strict=True))


def measure_rates(device: torch.device, rounds: int) -> Rates:
    rows, columns = (4096, 32768) if device.type == "cuda" else (256, 1024)
    weights = [nn.Parameter(each) for each in torch.randn(4, rows // 4, columns, device=device)]
    for each in weights:
        each.grad = torch.randn_like(each)
    source, copy = torch.randn(2, rows, columns, device=device)
    logits, targets = source.bfloat16().requires_grad_(), torch.randint(columns, (rows,), device=device)
    calls: dict[str, Callable[[], object]] = {
        "copy": lambda: copy.copy_(source),
        "update": models.updater(weights),
        "loss": lambda: torch.autograd.grad(models.loss_of(logits.float(), targets), logits),
    }
    for call in calls.values():
        call()
    samples = eager_samples(calls, device, rounds=rounds, launches=5)
    rate = {name: rows * columns / statistics.median(each) for name, each in samples.items()}
    return Rates(
        copied_bytes_per_second=2 * source.element_size() * rate["copy"],
        updated_parameters_per_second=rate["update"],
        logits_per_second=rate["loss"],
    )
