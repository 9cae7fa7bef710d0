"""The kinds of silent FP8 fault seen in public, and one or two ways to inject each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fp8gate.conf.schema import Config
from fp8gate.kernels.attention.emulated import EmulatedAttention
from fp8gate.kernels.backends import Backend
from fp8gate.kernels.expert_parallel import ShardedExperts
from fp8gate.stages.tools.faults import (
    amax_group,
    attention,
    casts,
    experts,
    gemms,
    gradient_exchange,
    layers,
    step,
    training,
)
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.findings import Finding, Status

Check = Callable[[Config, int], list[Finding]]
"""Of a config that names one recipe, and a seed."""
KINDS_OF_THE_STEP = range(30, 39)


@dataclass(frozen=True)
class Fault:
    kind: int
    name: str
    recipe: str
    """One under which the fault has an effect."""
    part: type[Backend] | type[Trainer] | None
    """Takes the healthy part's place. A backend here is the emulated one with a fault."""
    flavour: str = "ocp"
    in_baseline: bool = False
    model: str = "tiny"
    check: Check | None = None
    """For a fault without a `part`: checks it on CPU ranks or alone, in the place of the usual trial."""
    control: Check | None = None
    """The same without the fault."""
    workload: str = ""
    """One of `workloads.MODELS`, in the place of the built-in model."""
    accumulation: int = 1
    caught_as: Status = Status.FAIL

    @property
    def shows_in_a_run(self) -> bool:
        """Whether `attach` must catch it. It is tried on the others too, but many need test data or a second run."""
        return self.kind in KINDS_OF_THE_STEP

    @property
    def fits_any_backend(self) -> bool:
        return self.part is not None and not issubclass(self.part, Backend)


def _over_ranks(name: str, recipe: str, part: type[ShardedExperts]) -> Fault:
    return Fault(25, name, recipe, None, check=partial(experts.on_two_ranks, part), control=experts.healthy_dispatch)


def _in_attention(name: str, part: type[EmulatedAttention]) -> Fault:
    return Fault(38, name, "tensorwise", None, check=partial(attention.checked, part), control=attention.healthy)


FAULTS = {
    each.name: each
    for each in (
        Fault(1, "cast-truncates", "tensorwise", casts.Truncates),
        Fault(2, "cast-overflows", "delayed", casts.Overflows),
        Fault(3, "no-amax-floor", "rowwise", casts.DividesByZero),
        Fault(4, "amax-floor-too-high", "blockwise", casts.FloorsHigh),
        Fault(5, "mx-scale-to-nearest", "mxfp8", casts.RoundsExponentToNearest),
        Fault(6, "448-with-fnuz", "tensorwise", casts.AssumesOcpRange, "fnuz"),
        Fault(7, "ocp-bytes-read-as-fnuz", "tensorwise", casts.WritesOcpBytes, "fnuz"),
        Fault(8, "negative-zero-in-fnuz", "tensorwise", casts.KeepsSignOfZero, "fnuz"),
        Fault(9, "forward-in-e5m2", "tensorwise", casts.ForwardInE5m2),
        Fault(10, "output-2-percent-large", "tensorwise", gemms.TwoPercentLarge),
        Fault(10, "one-wgrad-shrinks-late", "tensorwise", training.ShrinksOneWgradLate),
        Fault(11, "grid-axes-swapped", "blockwise", gemms.SwapsGridAxes),
        Fault(12, "output-tile-zeroed", "tensorwise", gemms.SkipsOutputTile),
        Fault(12, "last-k-tile-dropped", "tensorwise", gemms.DropsLastKTile),
        Fault(13, "fast-accumulation-in-wgrad", "tensorwise", gemms.NeverPromotesWgrad),
        Fault(14, "rare-race", "tensorwise", gemms.Races),
        Fault(15, "idle-expert-stale-gradient", "blockwise", experts.LeavesIdleGradientStale, model="moe"),
        Fault(15, "token-to-wrong-expert", "tensorwise", experts.MisroutesAToken, model="moe"),
        Fault(16, "padding-summed", "tensorwise", gemms.SumsPadding),
        Fault(17, "softmax-sum-in-bf16", "tensorwise", training.SoftmaxSumInBf16),
        Fault(17, "norm-sum-in-bf16", "tensorwise", training.NormSumInBf16),
        Fault(17, "router-in-bf16", "tensorwise", experts.RoutesInBf16, model="moe"),
        Fault(18, "old-bytes-new-scale", "tensorwise", layers.OldBytesNewScale),
        Fault(19, "gradient-scale-frozen", "delayed", layers.FreezesGradientScale),
        Fault(20, "history-not-primed", "delayed", training.NeverPrimes),
        Fault(21, "recompute-in-bf16", "tensorwise", training.RecomputesInBf16),
        Fault(21, "history-pushed-twice", "delayed", layers.PushesAgainInRecompute),
        Fault(22, "history-lost-on-resume", "delayed", training.ForgetsHistory),
        Fault(23, "weights-quantised-once", "tensorwise", layers.QuantisesWeightsOnce),
        Fault(24, "masters-through-fp8", "tensorwise", training.RoundsMasters),
        Fault(24, "masters-kept-in-fp8", "blockwise", training.KeepsMastersInFp8),
        Fault(25, "amax-over-wrong-ranks", "delayed", None, check=amax_group.faulty, control=amax_group.healthy),
        _over_ranks("dispatch-amax-not-reduced", "tensorwise", experts.KeepsAmaxToItself),
        _over_ranks("dispatch-to-wrong-expert", "blockwise", experts.MisroutesOverRanks),
        Fault(26, "layers-not-converted", "tensorwise", training.SkipsLayers),
        Fault(26, "experts-not-converted", "tensorwise", experts.SkipsExperts, model="moe"),
        Fault(27, "head-converted", "tensorwise", training.ConvertsTheHead),
        Fault(28, "baseline-in-fp8", "tensorwise", training.BaselineInFp8, in_baseline=True),
        Fault(28, "baseline-in-fp16", "tensorwise", training.BaselineInFp16, in_baseline=True),
        Fault(29, "backend-hidden", "tensorwise", layers.Hidden),
        Fault(30, "nan-between-probes", "tensorwise", step.OneNanBetweenProbes),
        Fault(31, "second-micro-batch-stale", "tensorwise", step.SecondMicroBatchReadsNothing, accumulation=2),
        Fault(32, "bias-gradient-cut", "tensorwise", step.CutsBiasGradient, workload="mlp"),
        Fault(32, "input-gradient-cut", "tensorwise", step.CutsInputGradient),
        Fault(32, "norm-gradient-doubled", "tensorwise", step.DoublesNormGradient),
        Fault(32, "activation-derivative-wrong", "tensorwise", step.DropsADerivativeTerm),
        Fault(33, "micro-batch-lost", "tensorwise", step.KeepsOneMicroBatch, accumulation=4),
        Fault(33, "embedding-gradient-halved", "tensorwise", step.HalvesEmbeddingGradient),
        Fault(33, "fused-main-grad-overwritten", "tensorwise", step.OverwritesMainGrad, workload="own", accumulation=2),
        Fault(
            34,
            "fp8-sum-saturates",
            "tensorwise",
            None,
            check=gradient_exchange.faulty,
            control=gradient_exchange.healthy,
        ),
        Fault(35, "second-moment-underflows", "tensorwise", step.SecondMomentInE4m3),
        Fault(36, "compiled-wgrad-loses-rows", "tensorwise", step.SpoilsCompiledWgrad, workload="compiled"),
        Fault(37, "saved-input-overwritten", "tensorwise", step.SavesInputOnTheModule, workload="own"),
        Fault(38, "attention-in-fp8", "tensorwise", step.CastsProbabilities, caught_as=Status.INCONCLUSIVE),
        _in_attention("attention-loses-mass", attention.LosesMass),
        _in_attention("attention-dq-not-descaled", attention.ForgetsDescale),
        _in_attention("attention-dk-not-descaled", attention.ForgetsKeysDescale),
        _in_attention("attention-dv-not-descaled", attention.ForgetsValuesDescale),
        _in_attention("attention-sees-next-key", attention.ShowsNextKey),
        Fault(39, "scale-overflows", "tensorwise", casts.LetsScaleOverflow),
    )
}
