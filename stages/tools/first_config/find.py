"""What a repository trains, from reading its Python files. None of them is run."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

DEPTH = 3
"""Of folders below the repository's own."""
NOT_SOURCE = re.compile(r"[._].*|tests?|docs?|build|dist|venv|env|node_modules|site-packages|third_party")
FACTORY = re.compile(r"((build|make|create|get|new)_)?model")
TRAINS = re.compile(r"\.backward\(|\.train\(\)|\.fit\(|fp8gate\.attach")


@dataclass(frozen=True)
class Option:
    """One of a script's command-line options."""

    flag: str
    takes_value: bool = True
    choices: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.flag.lstrip("-").replace("-", "_").lower()


@dataclass(frozen=True)
class Factory:
    target: str
    required: tuple[str, ...]
    """Its arguments that have no default."""


def scripts(folder: Path) -> list[Path]:
    """The files that train when they are run, from `folder`, the likeliest first."""
    found = [file for file, module in _modules(folder) if TRAINS.search(ast.unparse(module)) and _is_script(module)]
    return sorted(found, key=lambda file: (file.name != "train.py", "train" not in file.name, len(file.parts), file))


def options_of(script: Path) -> list[Option]:
    """Those of argparse and click, and the globals that a configurator like nanoGPT's overrides."""
    if not (module := _parsed(script)):
        return []
    found = []
    for call in (node for node in ast.walk(module) if isinstance(node, ast.Call)):
        flags = [text for text in _texts(call.args) if text.startswith("--")]
        if flags and isinstance(call.func, ast.Attribute) and call.func.attr in ("add_argument", "option"):
            keywords = {each.arg: each.value for each in call.keywords}
            switch = "is_flag" in keywords or "store_true" in _texts([keywords.get("action")])
            found.append(Option(flags[0], not switch, _texts(getattr(keywords.get("choices"), "elts", ()))))
    if "configurator" in ast.unparse(module):
        targets = (each for node in module.body if isinstance(node, ast.Assign) for each in node.targets)
        found += [Option(f"--{each.id}") for each in targets if isinstance(each, ast.Name)]
    return found


def factories(folder: Path) -> list[Factory]:
    """Functions that are named as a model's factory is, or else the modules that no other module holds."""
    functions, classes, held = [], {}, set()
    for file, module in _modules(folder):
        path = ".".join(file.with_suffix("").parts).removeprefix("src.").removesuffix(".__init__")
        for node in module.body:
            if isinstance(node, ast.FunctionDef) and FACTORY.fullmatch(node.name):
                functions.append(Factory(f"{path}.{node.name}", _required(node)))
            elif isinstance(node, ast.ClassDef) and any(ast.unparse(each).endswith("Module") for each in node.bases):
                makers = (each for each in node.body if isinstance(each, ast.FunctionDef) and each.name == "__init__")
                required = next((_required(each)[1:] for each in makers), ())
                classes[f"{path}.{node.name}"] = Factory(f"{path}.{node.name}", required)
                held |= {ast.unparse(each.func).split(".")[-1] for each in ast.walk(node) if isinstance(each, ast.Call)}
    return functions or [each for target, each in classes.items() if target.split(".")[-1] not in held]


def _required(function: ast.FunctionDef) -> tuple[str, ...]:
    own = function.args
    positional = [*own.posonlyargs, *own.args]
    keywords = [each for each, default in zip(own.kwonlyargs, own.kw_defaults, strict=True) if default is None]
    return tuple(each.arg for each in (*positional[: len(positional) - len(own.defaults)], *keywords))


def _is_script(module: ast.Module) -> bool:
    """It has a loop or a main block at its top level, or ends with a call."""
    ends_with_call = bool(module.body) and isinstance(getattr(module.body[-1], "value", None), ast.Call)
    loops = any(isinstance(node, ast.For | ast.While | ast.With) for node in module.body)
    return loops or "__main__" in ast.unparse(module) or (ends_with_call and isinstance(module.body[-1], ast.Expr))


def _texts(nodes: Sequence[ast.AST | None]) -> tuple[str, ...]:
    return tuple(each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str))


def _modules(folder: Path, below: Path = Path()) -> Iterator[tuple[Path, ast.Module]]:
    for each in sorted((folder / below).iterdir()):
        if each.suffix == ".py" and (module := _parsed(each)):
            yield below / each.name, module
        elif len(below.parts) < DEPTH and _may_hold_source(each):
            yield from _modules(folder, below / each.name)


def _may_hold_source(path: Path) -> bool:
    readable = path.is_dir() and os.access(path, os.R_OK | os.X_OK)
    return readable and not (NOT_SOURCE.fullmatch(path.name) or (path / "pyvenv.cfg").exists())


def _parsed(file: Path) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
