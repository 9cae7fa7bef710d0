"""`engine=command`: the user's own trainer, started once per arm."""

import re
from dataclasses import dataclass
from typing import ClassVar, Literal

from fp8gate.conf.ranges import within

PLACEHOLDERS: tuple[str, ...] = (
    "seed",
    "precision",
    "flags",
    "steps",
    "last_step",
    "warmup",
    "output",
    "checkpoint",
    "python",
)
PLACEHOLDERS += ("exclude", "bf16_gemms")
FORK_PLACEHOLDERS = {"save": ("trunk", "forks"), "resume": ("trunk", "fork")}
PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}|(?<!\$)\{([a-z_]+|" + "|".join(PLACEHOLDERS) + r")\}")
"""The first group is an escaped one, which stands for itself in single braces."""
Argument = str | int | float


@dataclass(frozen=True, kw_only=True)
class CommandConfig:
    implementation: ClassVar[str] = "fp8gate.stages.training.engines.command.engine:CommandEngine"
    built_in_loop: ClassVar[bool] = False

    kind: Literal["command"]
    ranks: int
    command: tuple[Argument, ...] | str | None
    shell: bool
    flags: dict[str, tuple[Argument, ...]]
    """By precision, the arguments that `{flags}` stands for."""
    log: str | None
    """The file or folder that holds the losses; by default, the command's own output."""
    metric: str | None
    metric_in_bf16: str | None
    checkpoint: str | None
    checkpoint_step: int
    seconds: float
    inputs: tuple[str, ...]
    """Files and folders outside the tree that the trainer reads."""
    environment: tuple[str, ...] | None
    """A command whose output changes whenever the trainer's libraries or hardware do."""
    save: tuple[Argument, ...] = ()
    """Added to a baseline's command, to make it save its state into `{trunk}` after each of the steps in `{forks}`."""
    resume: tuple[Argument, ...] = ()
    """Added to a fork's command, to make it go on from the state that was saved in `{trunk}` after step `{fork}`."""

    def __post_init__(self) -> None:
        within(self, ranks=(1, 2**20), checkpoint_step=(0, 10**12), seconds=(0.001, 10**8))
        if not self.command:
            raise ValueError("engine=command needs engine.command, the list of arguments that starts your trainer")
        if self.shell != isinstance(self.command, str):
            raise ValueError("command must be a list of arguments, or else one line with shell: true")
        for name in self.placeholders:
            if name not in PLACEHOLDERS:
                known = ", ".join(PLACEHOLDERS)
                raise ValueError(f"unknown placeholder {{{name}}}; choose from {known}, or write {{{{{name}}}}}")
        given = self._named(self._words)
        for needed in (("seed",), ("precision", "flags"), ("steps", "last_step")):
            if given.isdisjoint(needed):
                raise ValueError(f"command must pass on {' or '.join(f'{{{name}}}' for name in needed)}")
        if not self.shell and any("flags" in self._named([word]) and word != "{flags}" for word in self._words):
            raise ValueError("{flags} must be a whole argument")
        if "flags" in self._named(self._flag_words):
            raise ValueError("flags cannot hold {flags}")
        for key, is_set in (("flags", bool(self.flags)), ("checkpoint", self.checkpoint is not None)):
            if is_set != (key in given):
                raise ValueError(f"set engine.{key} and put {{{key}}} in the command, or neither")
        for key, own in FORK_PLACEHOLDERS.items() if self.save or self.resume else ():
            named = self._named([str(word) for word in getattr(self, key)])
            if named - (set(PLACEHOLDERS) - {"flags"}) != set(own):
                raise ValueError(f"{key} must pass on {{{own[0]}}} and {{{own[1]}}}, and no unknown placeholder")

    @property
    def why_no_forks(self) -> str | None:
        return None if self.resume else "engine.save and engine.resume do not say how the trainer saves and resumes"

    @property
    def placeholders(self) -> set[str]:
        return self._named([*self._words, *self._flag_words, self.log or ""])

    @property
    def has_warmup(self) -> bool:
        """Whether the trainer is told of a BF16 warm-up. If not, a candidate must run FP8 from its first step."""
        return "warmup" in self._named([*self._words, *self._flag_words])

    @property
    def _words(self) -> list[str]:
        return [self.command] if isinstance(self.command, str) else [str(word) for word in self.command or ()]

    @property
    def _flag_words(self) -> list[str]:
        return [str(word) for words in self.flags.values() for word in words]

    @staticmethod
    def _named(words: list[str]) -> set[str]:
        return {match[2] for word in words for match in PLACEHOLDER.finditer(word) if match[2]}
