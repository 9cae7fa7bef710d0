"""From the user's template to one arm's command line."""

import re
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from fp8gate.conf.command import PLACEHOLDER, CommandConfig
from fp8gate.validation.arms import Request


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


def filled(text: str, values: Mapping[str, str], quote: Callable[[str], str] = str) -> str:
    """In one pass, so that braces in a value stay as they are."""

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}"
        return values["flags"] if match[2] == "flags" else quote(values[match[2]])

    return PLACEHOLDER.sub(replacement, text)


def command_line(engine: CommandConfig, values: Mapping[str, str]) -> list[str]:
    flags = [filled(str(word), values) for word in engine.flags.get(values["precision"], ())]
    if isinstance(engine.command, str):
        return ["sh", "-c", filled(engine.command, {**values, "flags": shlex.join(flags)}, shlex.quote)]
    words = map(str, engine.command or ())
    return [each for word in words for each in (flags if word == "{flags}" else [filled(word, values)])]
