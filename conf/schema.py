"""The type and range of every setting. The values are in the YAML files beside this one."""

import math
from dataclasses import dataclass, field
from typing import Literal

from fp8gate.conf import workload
from fp8gate.conf.cluster import ClusterConfig
from fp8gate.conf.decoder import DECODERS
from fp8gate.conf.engines import AnyEngineConfig
from fp8gate.conf.engines import EngineConfig as EngineConfig
from fp8gate.conf.long_runs import MOST_STEPS, StabilityConfig
from fp8gate.conf.ranges import distinct, within
from fp8gate.conf.serving import ServingConfig
from fp8gate.kernels.recipes import Recipe
from fp8gate.validation.stage_names import ALL_STAGES, SERVING

MOST_PAIRS = 1000
OWN_CONFIG = "fp8gate.yaml"
"""The file of settings that is read from the judged folder."""
MOST_PAIRS_ON_A_BUDGET = 128
USUAL_FORKS = (0.1, 0.2, 0.6)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int
    batch_size: int
    sequence_length: int
    learning_rate: float
    learning_rate_warmup: float
    """The share of the steps over which the rate rises. It then falls linearly to zero."""
    weight_decay: float
    gradient_clip: float
    bf16_warmup: float
    """The share of the steps that a candidate runs in BF16, rounded up."""
    accumulation: int
    recompute: bool
    evaluations: int
    evaluation_batches: int

    def __post_init__(self) -> None:
        within(self, steps=(2, MOST_STEPS), batch_size=(1, 65536), sequence_length=(2, 2**20))
        within(self, learning_rate=(1e-12, 10), learning_rate_warmup=(0, 1), weight_decay=(0, 10))
        within(self, gradient_clip=(1e-6, 1e12), bf16_warmup=(0, 0.5), accumulation=(1, self.batch_size))
        within(self, evaluations=(1, 10000), evaluation_batches=(1, 10000))
        if self.batch_size % self.accumulation:
            raise ValueError(f"batch_size {self.batch_size} must divide by accumulation {self.accumulation}")

    @property
    def bf16_steps(self) -> int:
        return min(math.ceil(round(self.bf16_warmup * self.steps, 9)), self.steps - 1)


@dataclass(frozen=True, kw_only=True)
class LayersConfig:
    """Which linear layers run in FP8, by shell patterns on their names."""

    include: tuple[str, ...]
    exclude: tuple[str, ...]
    first_blocks_in_bf16: int = 0
    last_blocks_in_bf16: int = 0
    """How many of the model's repeated blocks, at either end, stay in BF16 whatever the patterns say."""

    def __post_init__(self) -> None:
        within(self, first_blocks_in_bf16=(0, 1024), last_blocks_in_bf16=(0, 1024))


@dataclass(frozen=True, kw_only=True)
class ParityConfig:
    margin: float
    looks: tuple[int, ...]
    """The counts of pairs at which the verdict may be settled."""
    seeds: tuple[int, ...] | None
    """In order of use; 0, 1, 2 and so on if unset."""
    least_progress: float
    """By how many percent the baseline's held-out loss must fall for parity to mean anything."""
    earlier_looks: int = 0
    """Those that earlier flows took at the same code. A flow that pools their seeds sets this."""
    design: Literal["forks", "whole"] = "whole"
    forks: tuple[float, ...] = USUAL_FORKS
    """The shares of the steps after which each seed's three forks leave its baseline."""
    budget: float | None = None
    """Device-hours. If set, looks of twice the size follow the last one for as long as they fit into it."""

    def __post_init__(self) -> None:
        within(self, margin=(0.0001, 100), least_progress=(0, 100), earlier_looks=(0, 10**6))
        within(self, budget=(1e-6, 10**9))
        distinct(self, "looks", "seeds")
        if not (len(self.forks) == 3 and 0 < self.forks[0] < self.forks[1] < self.forks[2] < 1):
            raise ValueError(f"forks must be three rising shares of the steps, as in {list(USUAL_FORKS)}")
        if list(self.looks) != sorted(self.looks) or not 1 <= self.looks[0] <= self.looks[-1] <= MOST_PAIRS:
            raise ValueError(f"looks must rise, from 1 to at most {MOST_PAIRS} pairs, got {list(self.looks)}")
        if not all(0 <= seed < 2**32 for seed in self.seeds or ()):
            raise ValueError(f"seeds must be between 0 and 2^32 - 1, got {list(self.seeds or ())}")

    @property
    def planned_seeds(self) -> tuple[int, ...]:
        """Under a budget, the lowest seeds that are not listed follow the listed ones."""
        count, listed = self.planned_looks[-1], self.seeds or ()
        return tuple(dict.fromkeys([*listed, *range(count)]))[:count]

    @property
    def planned_looks(self) -> tuple[int, ...]:
        """With fewer seeds than the last look needs, the last look is at all of them."""
        count = min(len(self.seeds), self.looks[-1]) if self.seeds else self.looks[-1]
        looks = [*(look for look in self.looks if look < count), count]
        while self.budget and 2 * looks[-1] <= MOST_PAIRS_ON_A_BUDGET:
            looks.append(2 * looks[-1])
        return tuple(looks)

    @property
    def all_looks(self) -> int:
        """How many looks share the risk of a wrong verdict."""
        return self.earlier_looks + len(self.planned_looks)


@dataclass(frozen=True, kw_only=True)
class ProbesConfig:
    interval: int
    """Steps between looks inside the model, besides the first FP8 step and the last."""
    accept: tuple[str, ...] = ()
    """Patterns of the modules whose FP8 work may go unjudged. The gate counts such a flow only if its policy allows."""
    attention: tuple[str, ...] = ()
    """Patterns of the modules that are called with q, k and v, and are to be judged as attention."""

    def __post_init__(self) -> None:
        within(self, interval=(1, MOST_STEPS))


@dataclass(frozen=True, kw_only=True)
class ThroughputConfig:
    rounds: int
    steps: int
    least_speedup: float | None
    """If set, FP8 on real hardware fails below this multiple of BF16's speed."""
    most_slowdown: float | None = None
    """If set, a step fails when it takes this many percent longer than at an earlier commit on the same hardware."""
    since: str | None = None
    """That commit; if unset, the nearest ancestor that was timed."""
    equal_quality: bool = False
    """Whether to train longer baselines too, for the speed-up net of the tokens that the gap costs."""
    model: str = "auto"
    """Whose width a built-in model is timed at: a key of `DECODERS`, `own`, or `auto` for Llama-3-8B's on FP8 GPUs."""
    compile: bool | None = None
    """If unset, only a dense built-in model at another's width is compiled."""

    def __post_init__(self) -> None:
        within(self, rounds=(3, 10000), steps=(1, 10000), least_speedup=(0.01, 100), most_slowdown=(0, 1000))
        if self.since and self.most_slowdown is None:
            raise ValueError("since names the commit for most_slowdown: set that too")
        if self.model not in (known := ("auto", "own", *DECODERS)):
            raise ValueError(f"unknown model {self.model!r}; choose from {', '.join(known)}")


@dataclass(frozen=True, kw_only=True)
class ReuseConfig:
    ignore: tuple[str, ...] = ()
    """Shell patterns for files and folders whose changes do not matter, from the judged folder or the root."""


@dataclass(frozen=True, kw_only=True)
class Config:
    profile: str
    stages: tuple[str, ...]
    recipes: tuple[str, ...]
    recipe: dict[str, Recipe]
    """The definition of every recipe that `recipes` may name."""
    flavour: Literal["ocp", "fnuz"]
    backend: str
    device: Literal["auto", "cpu", "cuda"]
    workers: int | None
    """How many arms run at once; if unset, one per CPU core up to 8, or as many as fit on the GPUs."""
    engine: AnyEngineConfig
    model: workload.LlamaConfig | workload.MoeConfig | workload.HuggingFaceConfig | workload.CustomConfig
    data: workload.TextConfig | workload.TokensConfig | workload.CustomConfig
    loss: workload.Call | None
    optimiser: workload.Call | None
    metrics: dict[str, workload.MetricConfig]
    own_layers: workload.OwnLayersConfig | None
    layers: LayersConfig
    train: TrainConfig
    parity: ParityConfig
    probes: ProbesConfig
    stability: StabilityConfig
    throughput: ThroughputConfig
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    serving: ServingConfig = field(default_factory=ServingConfig)
    reuse: ReuseConfig = field(default_factory=ReuseConfig)

    def __post_init__(self) -> None:
        distinct(self, "stages", "recipes")
        for name in self.stages:
            if name not in ALL_STAGES:
                raise ValueError(f"unknown stage {name!r}; choose from {', '.join(map(repr, ALL_STAGES))}")
        if self.serving.checkpoint and SERVING not in self.stages:
            raise ValueError("serving.checkpoint is judged by the serving stage only; add stages=[serving]")
        within(self, workers=(1, 256))
        workload.require_target("loss", self.loss)
        workload.require_target("optimiser", self.optimiser)
        if self.own_layers and self.backend != "auto":
            raise ValueError(f"a model with own_layers is its own backend; leave out backend={self.backend}")
        if self.throughput.model in DECODERS and not isinstance(self.model, workload.DecoderConfig):
            raise ValueError("a model of your own is timed as it is; leave out throughput.model")
        if self.throughput.compile and self.engine.kind != "torch":
            raise ValueError("throughput.compile needs engine=torch")
        if not self.engine.built_in_loop:
            self._refuse_what_needs_our_loop()
        for name in self.metrics:
            workload.require_metric_name(name)
        for name in self.recipes:
            if name not in self.recipe:
                raise ValueError(f"unknown recipe {name!r}; choose from {', '.join(self.recipe)}")

    @property
    def names_own_code(self) -> bool:
        """Whether fp8gate's loop is to call code of the user's."""
        custom = "custom" in (self.model.kind, self.data.kind)
        return bool(custom or self.loss or self.optimiser or self.metrics or self.own_layers)

    def _refuse_what_needs_our_loop(self) -> None:
        if self.backend != "auto" or self.metrics or self.own_layers:
            raise ValueError("engine=command leaves backend, metrics and own_layers to the trainer; leave them out")
        if self.stability.ladder.rungs or self.stability.compare_warmup:
            raise ValueError("engine=command needs stability.ladder.rungs=0 and stability.compare_warmup=false")
        if SERVING in self.stages:
            raise ValueError("engine=command keeps no weights; judge one with stages=[serving] serving.checkpoint=DIR")
