"""What `bench step` can be asked for, and what it records. `plan` reads these records, so there is no torch here."""

from collections.abc import Sequence
from dataclasses import dataclass

from fp8gate.conf.decoder import Decoder
from fp8gate.validation.arms import BASELINE

BACKEND_OF = {
    "native": "native",
    "native-swiglu": "native",
    "te": "te",
    "te-layer": "te",
    "torchao": "torchao",
    "emulated": "emulated",
}
"""By contender. `native-swiglu` adds `swiglu_mlp` to the block, and `te-layer` is te.TransformerLayer in its place."""
MODES = ("compiled", "eager")
ALWAYS_EAGER = ("te", "te-layer", "emulated")


@dataclass(frozen=True, kw_only=True)
class Case:
    shape: Decoder
    batch: int
    sequence: int
    whole: bool = False
    """A training step of the whole model over FP32 masters, or else one block's forward and backward pass in BF16."""

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence

    def __str__(self) -> str:
        shape = self.shape
        what = f"a training step of {shape.layers} layers, vocabulary {shape.vocabulary}" if self.whole else "one block"
        return f"{what}, {shape}, {self.batch} x {self.sequence} tokens"


@dataclass(frozen=True)
class Contender:
    backend: str
    """A key of BACKEND_OF, or `torch` for the plain block in BF16."""
    recipe: str
    mode: str

    def __str__(self) -> str:
        return f"{self.backend} {self.recipe} {self.mode}"

    @property
    def baseline(self) -> "Contender":
        """The same model in BF16."""
        return Contender("te-layer" if self.backend == "te-layer" else "torch", BASELINE, self.mode)


def contenders(backends: Sequence[str], recipes: Sequence[str], modes: Sequence[str]) -> list[Contender]:
    """Every combination, whether or not it can run. Only blockwise and delayed have a fused SwiGLU."""
    return [
        Contender(backend, recipe, mode)
        for backend in backends
        for mode in (["eager"] if backend in ALWAYS_EAGER else modes)
        for recipe in recipes
        if backend != "native-swiglu" or recipe in ("blockwise", "delayed")
    ]


@dataclass(frozen=True, kw_only=True)
class Point:
    """One contender's measurements. Times are seconds a step."""

    backend: str
    recipe: str
    mode: str
    emulated: bool
    seconds: float
    samples: list[float]
    host_seconds: float
    """To launch a step, without waiting for it."""
    split: dict[str, float] | None
    """`time_split.Split`, if the profiler saw the kernels."""
    peak_bytes: int
    saved_bytes: int | None
    """Held from the forward pass for the backward pass; on a GPU only."""
    error: float
    """The worst weight gradient's relative RMS error against the baseline's."""

    @property
    def contender(self) -> Contender:
        return Contender(self.backend, self.recipe, self.mode)


@dataclass(frozen=True, kw_only=True)
class Rates:
    """What a training step does outside its blocks."""

    copied_bytes_per_second: float
    """Read plus written."""
    updated_parameters_per_second: float
    logits_per_second: float
    """Through the loss, forward and backward."""
