"""One set of settings that `tune` may choose."""

import glob
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from fp8gate.conf.schema import Config
from fp8gate.kernels.recipes import BF16, NAMED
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

    def values(self, config: Config) -> dict[str, Any]:
        """By dotted key, the settings that make `config` this choice."""
        values: dict[str, Any] = {"recipes": [self.recipe]}
        values |= {f"recipe.{self.recipe}.{gemm}": BF16 for gemm in self.gemms}
        own, usual = asdict(self.applied_to(config).layers), asdict(config.layers)
        changed = {f"layers.{key}": value for key, value in own.items() if value != usual[key]}
        return values | {key: list(value) if isinstance(value, tuple) else value for key, value in changed.items()}

    def overrides(self, config: Config) -> list[str]:
        """For `fp8gate run`."""
        as_text = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
        # A recipe of the user's own may not have the key yet.
        marks = {f"recipe.{self.recipe}.{gemm}": "++" * (self.recipe not in NAMED) for gemm in self.gemms}
        plain = {"recipes": f"[{self.recipe}]"} | dict.fromkeys(marks, BF16)
        values = self.values(config).items()
        return [f"{marks.get(key, '')}{key}={plain.get(key) or as_text(value)}" for key, value in values]

    @property
    def in_bf16(self) -> str:
        ends = ["the first block"] * self.first_blocks + ["the last block"] * self.last_blocks
        return some([*self.gemms, *ends, *sorted(self.layers)], PARTS_NAMED)

    def __str__(self) -> str:
        return f"{self.recipe} with {self.in_bf16} in BF16" if self.in_bf16 else self.recipe
