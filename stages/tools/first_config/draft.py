"""A repository's first settings, for a training command or a model factory, and the file that holds them."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from fp8gate.conf.command import PLACEHOLDER
from fp8gate.stages.tools.first_config import find
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.wording import some

FIRST_RECIPE = "tensorwise"
"""Every FP8 library has it."""
OPTIONS = {
    "seed": r"(random_|manual_)?seed",
    "steps": r"((max|num|n|total)_)?(train(ing)?_)?(steps|iters|iterations)",
    "warmup": r"bf16_(warmup(_steps)?|steps)",
    "exclude": r"((fp8|float8)_)?exclude(_layers)?|bf16_layers|skip_layers",
    "bf16_gemms": r"bf16_gemms",
    "output": r"out(put)?(_dir)?",
}
"""By placeholder, the names that trainers give the option which takes it."""
PRECISION = r"precision|((fp8|float8)_)?recipe(_name)?"
FOLLOW_STEPS = r"lr_decay_(iters|steps)|eval_(interval|steps|every)"
FP8_SWITCH = r"((use|enable)_)?(fp8|float8)"
NEEDED = {
    "seed": ({"seed"}, "sets the initial weights and the data's order"),
    "steps": ({"steps", "last_step"}, "sets the number of optimiser steps"),
    "precision": ({"precision", "flags"}, "takes bf16 or a recipe's name, and converts the model for a recipe"),
}
COMMENTS = {
    "engine": "Your trainer, started for each run with its {placeholders} filled in: docs/guides/own-trainer.md.\n"
    "Have it call fp8gate.attach(model), log its training loss, and log a held-out loss at its last step.",
    "model": "The function or class that builds your model, and its arguments: docs/guides/own-model.md.",
    "recipes": "The FP8 recipes to judge. `fp8gate doctor` lists them, and `fp8gate tune` chooses among them.",
    "profile": "The size of a flow: smoke fits a CPU, and commit, nightly and release need a GPU.",
    "data": "What to train on. Without this, it is the Python source on this machine.",
    "layers": "The linear layers that stay in BF16, as shell patterns. `fp8gate tune` finds those that need to.",
    "parity": "By how many percent FP8's held-out loss may exceed BF16's. The gate's policy caps this.",
}
EXAMPLES = {
    "profile": "smoke",
    "data": {"kind": "text", "path": "/data/corpus.txt"},
    "layers": {"exclude": ["*head", "output", "*embed*", "*router*", "*.gate"]},
    "parity": {"margin": 1.0},
}
"""Written as comments, where the draft has no such key."""


@dataclass(frozen=True)
class Draft:
    settings: dict[str, Any]
    about: str
    """What was chosen, in words."""
    missing: list[str] = field(default_factory=list)
    """What the user must add before it can be tried."""


def draft_for(folder: Path, recipes: Sequence[str], command: str | None, model: str | None) -> Draft:
    """Without a command or a model, a trainer that knows of FP8 comes first, and then a model that needs no config."""
    if command is not None:
        return _of_command(folder, _words(command), recipes)
    models = find.factories(folder)
    if model is not None:
        target = model.replace(".py:", ":").replace("/", ".").replace(":", ".")
        return _of_model(next((each for each in models if each.target == target), find.Factory(target, ())))
    trainers = [_of_command(folder, ["{python}", script.as_posix()], recipes) for script in find.scripts(folder)]
    if ready := next((each for each in trainers if not each.missing), None):
        return ready
    if len(models) == 1 and not (trainers and models[0].required):
        return _of_model(models[0])
    if trainers:
        return trainers[0]
    found = f"several models, {some((each.target for each in models), 4)}," if models else "no model or training script"
    raise CannotJudge(f"found {found} in {folder}; name one with --model MODULE.NAME or --command 'python train.py'")


def render(settings: Mapping[str, Any]) -> str:
    blocks = ["# Settings for fp8gate. Every key is listed in its docs/reference/settings.md.\n"]
    own_trainer = "engine" in settings
    examples = {
        key: value for key, value in EXAMPLES.items() if not (key in settings or (key == "data" and own_trainer))
    }
    for key, value in {**settings, **examples}.items():
        style = None if isinstance(value, dict | list) else False
        text = yaml.safe_dump({key: value}, default_flow_style=style, sort_keys=False, width=110, allow_unicode=True)
        lines = [f"# {line}" for line in COMMENTS.get(key, "").splitlines()]
        lines += [f"{'# ' * (key in examples)}{line}" for line in text.splitlines()]
        blocks.append("\n".join(lines) + "\n")
    return "\n".join(blocks)


def _words(command: str) -> list[str]:
    try:
        program, *arguments = shlex.split(command)
    except ValueError as error:
        raise CannotJudge(f"--command must be a command line, as in 'python train.py' ({error})") from error
    if program.endswith(".py"):
        return ["{python}", program, *arguments]
    return ["{python}" if program in ("python", "python3") else program, *arguments]


def _of_model(factory: find.Factory) -> Draft:
    arguments = dict.fromkeys(factory.required, "???")
    settings = {"model": {"_target_": factory.target, **arguments}, "recipes": [FIRST_RECIPE]}
    return Draft(settings, f"the model {factory.target}, in fp8gate's own training loop")


def _of_command(folder: Path, words: list[str], recipes: Sequence[str]) -> Draft:
    """Adds the script's own options for the placeholders that the words lack."""
    script = next((word for word in words if word.endswith(".py") and (folder / word).is_file()), None)
    options = find.options_of(folder / script) if script else []
    command, flags, chosen = list(words), dict[str, list[str]](), [FIRST_RECIPE]

    def lacks(name: str) -> bool:
        given = {match[2] for word in command for match in PLACEHOLDER.finditer(word)}
        return given.isdisjoint(NEEDED[name][0] if name in NEEDED else {name})

    if lacks("precision"):
        arguments, flags, chosen = _precision_arguments(options, recipes)
        command += arguments
    for name, pattern in OPTIONS.items():
        # The last of two values wins, so a fixed one among the user's words does no harm.
        command += [f"{each.flag}={{{name}}}" for each in _named(options, pattern)[:1] if lacks(name)]
    fixed = {word.partition("=")[0] for word in command}
    command += [f"{each.flag}={{steps}}" for each in _named(options, FOLLOW_STEPS) if each.flag not in fixed]
    missing = [name for name in NEEDED if lacks(name)]
    command += [f"--{name}={{{name}}}" for name in missing]
    engine = {"kind": "command", "command": command} | ({"flags": flags} if flags else {})
    wanted = [f"--{name}, which {NEEDED[name][1]}" for name in missing]
    return Draft({"engine": engine, "recipes": chosen}, f"your trainer, {script or words[0]}", wanted)


def _precision_arguments(
    options: Sequence[find.Option], recipes: Sequence[str]
) -> tuple[list[str], dict[str, list[str]], list[str]]:
    """What to add to the command, the `engine.flags` that this needs, and the recipes that the trainer has."""
    switch = [each.flag for each in _named(options, FP8_SWITCH, takes_value=False)[:1]]
    if not (option := next(iter(_named(options, PRECISION)), None)):
        return ["{flags}"] * len(switch), {FIRST_RECIPE: switch} if switch else {}, [FIRST_RECIPE]
    values = {name: name for name in recipes if name in option.choices}
    if not values:
        plain = [each for each in option.choices if re.search("f(p|loat)8", each)]
        values = {FIRST_RECIPE: plain[0] if plain else FIRST_RECIPE}
        if option.choices and not (plain or switch):
            return [], {}, [FIRST_RECIPE]
    in_bf16 = [each for each in option.choices if re.fullmatch("bf(loat)?16", each)]
    if not switch and (not option.choices or (in_bf16 == [BASELINE] and [*values] == [*values.values()])):
        return [f"{option.flag}={{precision}}"], {}, list(values)
    flags = {name: [*switch, f"{option.flag}={value}"] for name, value in values.items()}
    if option.choices and values[next(iter(values))] not in option.choices:
        flags = {FIRST_RECIPE: [*switch, *(f"{option.flag}={each}" for each in in_bf16[:1])]}
    return ["{flags}"], flags | ({BASELINE: [f"{option.flag}={in_bf16[0]}"]} if in_bf16 else {}), list(values)


def _named(options: Sequence[find.Option], pattern: str, *, takes_value: bool = True) -> list[find.Option]:
    return [each for each in options if re.fullmatch(pattern, each.name) and each.takes_value == takes_value]
