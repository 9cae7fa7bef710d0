"""One set of settings that `tune` may choose."""

import glob
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from fp8gate.conf.schema import Config
from fp8gate.kernels.recipes import BF16, NAMED, RECIPES, Recipe
from fp8gate.validation.wording import some

PARTS_NAMED = 3


@dataclass(frozen=True)
class Choice:
    """A recipe, and what stays in BF16 besides what the user's settings keep there."""

    recipe: str
    layers: frozenset[str] = frozenset()
    gemms: tuple[str, ...] = ()
    """Of every layer."""
    first_blocks: int = 0
    last_blocks: int = 0

    def keeping(self, layers: Iterable[str]) -> Self:
        """With these layers in BF16 too."""
        return replace(self, layers=self.layers.union(layers))

    def applied_to(self, config: Config) -> Config:
        """Raises `ValueError` if the recipe cannot have these GEMMs in BF16."""
        layers = replace(
            config.layers,
            exclude=(*config.layers.exclude, *map(glob.escape, sorted(self.layers))),
            first_blocks_in_bf16=config.layers.first_blocks_in_bf16 + self.first_blocks,
            last_blocks_in_bf16=config.layers.last_blocks_in_bf16 + self.last_blocks,
        )
        gemms: dict[str, Any] = dict.fromkeys(self.gemms, BF16)
        recipe = config.recipe | {self.recipe: replace(config.recipe[self.recipe], **gemms)}
        return replace(config, recipes=(self.recipe,), recipe=recipe, layers=layers)

    def name(self, config: Config) -> str:
        """The gate refuses a standard name on a changed recipe. Another trainer is given the name, so keeps it."""
        if not (self.gemms and self.recipe in RECIPES and config.engine.built_in_loop):
            return self.recipe
        name = "_".join([self.recipe, BF16, *self.gemms])
        while name in config.recipe:
            name += "_"
        return name

    def alters_a_standard_recipe(self, config: Config) -> bool:
        return bool(self.gemms) and self.name(config) in RECIPES

    def values(self, config: Config) -> dict[str, Any]:
        """By dotted key, the settings that make `config` this choice."""
        name, fields = self.name(config), dict[str, Any].fromkeys(self.gemms, BF16)
        if name != self.recipe:
            recipe = self.applied_to(config).recipe[self.recipe]
            plain = asdict(Recipe(name=recipe.name, flavour=recipe.flavour))
            fields = {key: value for key, value in asdict(recipe).items() if value != plain[key]}
        values: dict[str, Any] = {"recipes": [name]} | dict(_dotted(f"recipe.{name}", fields))
        own, usual = asdict(self.applied_to(config).layers), asdict(config.layers)
        changed = {f"layers.{key}": value for key, value in own.items() if value != usual[key]}
        return values | {key: list(value) if isinstance(value, tuple) else value for key, value in changed.items()}

    def overrides(self, config: Config) -> list[str]:
        """For `fp8gate run`."""
        as_text = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
        # A recipe of the user's own may not have the key yet.
        name, values = self.name(config), self.values(config)
        marks = {key: "++" * (name not in NAMED) for key in values if key.startswith("recipe.")}
        plain = {"recipes": f"[{name}]"} | {key: str(values[key]) for key in marks}
        return [f"{marks.get(key, '')}{key}={plain.get(key) or as_text(value)}" for key, value in values.items()]

    @property
    def in_bf16(self) -> str:
        ends = ["the first block"] * self.first_blocks + ["the last block"] * self.last_blocks
        return some([*self.gemms, *ends, *sorted(self.layers)], PARTS_NAMED)

    def __str__(self) -> str:
        return f"{self.recipe} with {self.in_bf16} in BF16" if self.in_bf16 else self.recipe


def _dotted(prefix: str, fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _dotted(f"{prefix}.{key}", value)
        elif value is not None:
            yield f"{prefix}.{key}", value
