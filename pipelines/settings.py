"""From a command line and the user's file to a checked, frozen config."""

import difflib
import json
import re
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from fp8gate.conf.engines import ENGINES
from fp8gate.conf.schema import Config
from fp8gate.conf.workload import DATA, MODELS
from fp8gate.kernels.recipes import FLAVOURS
from fp8gate.pipelines.runtime import yaml_limits
from fp8gate.validation.errors import CannotJudge, one_line
from fp8gate.validation.gate import floors
from fp8gate.validation.gate.policy import Policy

T = TypeVar("T")

GROUPS = ("profile", "backend", "engine", "model", "data")
RECIPE_NAME = re.compile(r"(?!bf16$)[A-Za-z][\w-]{0,63}", re.ASCII)
"""Recipe names become parts of file names and MLflow keys."""
_hydra_is_global = threading.Lock()


def load_config(overrides: Sequence[str] = (), file: Path | None = None) -> Config:
    """Overrides win over the file, and the file over the profile."""
    own = read_yaml(file) if file else {}
    chosen = _choose_groups(own, overrides)
    try:
        settings = _compose([*chosen, *overrides], own)
    except (HydraException, OmegaConfBaseException) as error:
        raise CannotJudge(_explain(error, chosen)) from error
    return from_settings(settings)


def from_settings(settings: dict[str, Any]) -> Config:
    definitions, flavour = settings.get("recipe"), settings.get("flavour", FLAVOURS[0])
    for name, fields in definitions.items() if isinstance(definitions, dict) else ():
        if not (RECIPE_NAME.fullmatch(str(name)) and isinstance(fields, dict)):
            raise CannotJudge(f"recipe.{name} must be a mapping, named with letters, digits, - and _, and not bf16")
        if fields.setdefault("flavour", flavour) != flavour:
            raise CannotJudge(f"recipe.{name}.flavour cannot differ from the run's; set flavour={fields['flavour']}")
        fields["name"] = name
    for group, schemas in (("engine", ENGINES), ("model", MODELS), ("data", DATA)):
        if isinstance(section := settings.get(group), dict):
            if section.get("kind") not in list(schemas):
                raise CannotJudge(f"{group}.kind must be one of {', '.join(schemas)}, got {section.get('kind')!r}")
            if section["kind"] == "custom":
                settings[group] = _with_call(section, "kind")
            # Alone first: within the union, an error would be reported against every kind.
            checked(schemas[section["kind"]], settings[group], group)
    if isinstance(metrics := settings.get("metrics"), dict):
        settings["metrics"] = {name: _with_call(each, "direction", "margin") for name, each in metrics.items()}
    return checked(Config, settings)


def _with_call(section: Any, *own_keys: str) -> Any:
    """Users write a target's arguments beside the section's own keys; the schema keeps them apart."""
    if not isinstance(section, dict):
        return section
    own = {key: section[key] for key in own_keys if key in section}
    return own | {"call": {key: value for key, value in section.items() if key not in own}}


def load_policy(profile: str | None, file: Path | None, *, default: str) -> Policy:
    """The profile's own policy, with the file's keys in place of its own."""
    own = read_yaml(file) if file else {}
    name = profile or own.get("profile", default)
    if name not in options("policy"):
        raise CannotJudge(f"unknown profile {name!r}; choose from {', '.join(options('policy'))}")
    if own.get("profile", name) != name:
        raise CannotJudge(f"--profile asks for {name}, but {file} for {own['profile']}")
    built_in = yaml.safe_load((resources.files("fp8gate.conf") / "policy" / f"{name}.yaml").read_bytes())
    if "binding" in own:
        raise CannotJudge(_unknown_key("binding", list(built_in)))
    return replace(checked(Policy, built_in | own), binding=floors.binding(built_in, own))


def checked(schema: type[T], settings: dict[str, Any], *prefix: str) -> T:
    """Build the dataclass, or name the first setting that does not fit it."""
    try:
        # Through JSON, strict mode takes a list for a tuple and still refuses `true` for a number.
        return TypeAdapter(schema).validate_json(json.dumps(settings, default=str), strict=True, extra="forbid")
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(str(part) for part in (*prefix, *error["loc"]) if isinstance(part, str))
        if error["type"] == "unexpected_keyword_argument":
            raise CannotJudge(_unknown_key(key, _keys({prefix[0]: settings} if prefix else settings))) from errors
        if error["type"] == "missing":
            raise CannotJudge(f"{key} is not set") from errors
        if error["type"] == "value_error":
            raise CannotJudge(f"{key}: {error['ctx']['error']}".removeprefix(": ")) from errors
        expected = error["msg"].replace("Input should be", "must be").replace("a valid array", "a list, as in [a,b]")
        raise CannotJudge(f"{key} {expected}, got {error['input']!r}") from errors


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            yaml_limits.require_small(stream)
            loaded = OmegaConf.load(stream)
    except (OSError, yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise CannotJudge(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(loaded, DictConfig):
        raise CannotJudge(f"{file} must hold a mapping of settings, not a list")
    return _plain(loaded, resolve=False)


def options(group: str) -> list[str]:
    files = (resources.files("fp8gate.conf") / group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def _choose_groups(own: dict[str, Any], overrides: Sequence[str]) -> list[str]:
    """Take the file's choices of group out of it, as overrides, unless the command line makes its own."""
    given = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise CannotJudge(f"expected KEY=VALUE, got {override!r}; write lists without spaces, as in recipes=[a,b]")
        given[key] = value.strip("'\"")
    chosen = {}
    for group in GROUPS:
        section = own.get(group)
        if isinstance(section, str):
            chosen[group] = own.pop(group)
        elif isinstance(section, dict) and (kind := "custom" if "_target_" in section else section.get("kind")):
            if group in given and given[group] != kind:
                del own[group]
            elif kind in options(group):
                chosen[group] = kind
        name = given.get(group, chosen.get(group))
        if name is not None and name not in options(group):
            raise CannotJudge(f"unknown {group} {name!r}; choose from {', '.join(options(group))}")
    return [f"{group}={name}" for group, name in chosen.items() if group not in given]


def _compose(overrides: list[str], own: dict[str, Any]) -> dict[str, Any]:
    for reserved in ("defaults", "hydra"):
        if reserved in own:
            raise CannotJudge(
                f"the config file cannot set {reserved}; choose groups with keys, as in `profile: commit`"
            )
    with _hydra_is_global, warnings.catch_warnings(action="ignore"):
        ConfigStore.instance().store("user_file", own, package="_global_")
        with initialize_config_module("fp8gate.conf", version_base="1.3"):
            return _plain(compose("config", overrides), resolve=True)


def _plain(config: DictConfig, *, resolve: bool) -> dict[str, Any]:
    container = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
    assert isinstance(container, dict)
    return {str(key): value for key, value in container.items()}


def _explain(error: Exception, chosen: list[str]) -> str:
    if unknown := re.search(r"Could not override '([^']+)'\.\s+To append", str(error)):
        return _unknown_key(unknown[1], _keys(_compose(chosen, {})))
    first_line = one_line(error)
    override = getattr(error, "override", None)
    return f"cannot read the override {override!r}: {first_line}" if override else f"bad setting: {first_line}"


def _unknown_key(key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(key, [each for each in known if not f"{each}.".startswith(f"{key}.")], n=1)
    return f"unknown key {key!r}" + (f"; did you mean {close[0]}?" if close else "; see docs/reference/settings.md")


def _keys(settings: dict[str, Any], prefix: str = "") -> list[str]:
    nested = [_keys(value, f"{prefix}{key}.") for key, value in settings.items() if isinstance(value, dict)]
    return [f"{prefix}{key}" for key in settings] + [key for keys in nested for key in keys]
