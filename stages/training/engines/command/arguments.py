"""From the user's template to one arm's command line."""

import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fp8gate.conf.command import PLACEHOLDER, CommandConfig
from fp8gate.kernels.recipes import BF16, GEMMS
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.validation.arms import Request
from fp8gate.validation.attestation import Order


def values_for(engine: CommandConfig, request: Request, warmup: int, output: Path) -> dict[str, str]:
    return {
        "seed": str(request.seed),
        "precision": request.precision,
        "steps": str(request.steps),
        "last_step": str(engine.checkpoint_step + request.steps),
        "warmup": str(warmup),
        "output": str(output),
        "checkpoint": engine.checkpoint or "",
        "python": sys.executable,
    }


def choices_in(order: Order) -> dict[str, str]:
    """What a candidate keeps in BF16. A baseline gets neither, since all candidates share it."""
    gemms = [gemm for gemm in GEMMS if order.recipe and order.recipe[gemm] == BF16]
    return {"exclude": ",".join(order.exclude if order.recipe else ()), "bf16_gemms": ",".join(gemms)}


def forking_arguments(engine: CommandConfig, job: ArmJob, values: Mapping[str, str]) -> list[str]:
    """Those that make a baseline save its state, or a fork start from one."""
    if not job.trunk:
        return []
    steps = [str(engine.checkpoint_step + step) for step in job.saved_steps or [job.request.fork]]
    own = {**values, "trunk": str(job.trunk), "forks": ",".join(steps), "fork": steps[0]}
    return [filled(str(word), own) for word in (engine.resume if job.request.fork else engine.save)]


def filled(text: str, values: Mapping[str, str], quote: Callable[[str], str] = str) -> str:
    """In one pass, so that braces in a value stay as they are."""

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}"
        return values["flags"] if match[2] == "flags" else quote(values[match[2]])

    return PLACEHOLDER.sub(replacement, text)


def command_line(engine: CommandConfig, values: Mapping[str, str], added: Sequence[str] = ()) -> list[str]:
    flags = [filled(str(word), values) for word in engine.flags.get(values["precision"], ())]
    if isinstance(engine.command, str):
        line = filled(engine.command, {**values, "flags": shlex.join(flags)}, shlex.quote)
        return ["sh", "-c", f"{line.rstrip()} {shlex.join(added)}" if added else line]
    words = map(str, engine.command or ())
    return [each for word in words for each in (flags if word == "{flags}" else [filled(word, values)])] + [*added]
