"""One probed step's GEMMs and casts, entered in the ledger layer by layer."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.backends.base import CUBLAS_PROMOTION
from fp8gate.stages.training.attach_jax.checks.arithmetic import CastReading, agreement_of, read_cast
from fp8gate.stages.training.attach_jax.checks.recipes import JaxRecipe, departure, recipe_of
from fp8gate.stages.training.attach_jax.checks.step_ledger import StepLedger
from fp8gate.stages.training.attach_jax.program.casts import Cast
from fp8gate.stages.training.attach_jax.program.gemms import ONE_OPERAND, Gemm
from fp8gate.stages.training.attach_jax.program.graph import Unprobed
from fp8gate.stages.training.attach_jax.program.survey import Survey
from fp8gate.stages.training.attach_jax.replay.replay import Sampled
from fp8gate.stages.training.probes.gemm_check import Reading
from fp8gate.stages.training.probes.ledger import COARSE_ERROR, LEAST_GAIN
from fp8gate.stages.training.probes.model_ledger import FP8_MULTIPLE
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.findings import Status

PRECISIONS = {"bfloat16": "BF16", "float16": "FP16", "float32": "FP32", "float64": "FP64"}


def audit(ledger: StepLedger, survey: Survey, sampled: Sampled) -> list[Gemm]:
    """Holds each layer's precision to the order, counts the FLOPs, and returns the FP8 GEMMs that ran."""
    if not survey.trains:
        raise Unprobed("no backward pass of jax.grad was found in it, outside any while loop; wrap the training step")
    gemms = [gemm for gemm in survey.gemms if sampled.runs(gemm.node)]
    in_fp8 = [gemm for gemm in gemms if gemm.in_fp8]
    if in_fp8 and ledger.order.precision is None and ledger.recipe is None:
        ledger.recipe, ledger.steps = recipe_of(in_fp8), []
    if in_fp8 and ledger.any_flavour and ledger.recipe:
        ledger.recipe, ledger.any_flavour = replace(ledger.recipe, flavour=recipe_of(in_fp8).flavour), False
    for place, why in survey.unjudged.items():
        ledger.not_judged(place, why)
    for place in survey.frozen:
        ledger.note(
            "scales", place, "state", "its scale is a constant of the step; pass the FP8 state in and return it"
        )
    set_up = {gemm.layer for gemm in gemms if gemm.casts or gemm.unjudged}
    for gemm in gemms:
        if gemm.layer:
            _audit_gemm(ledger, gemm, set_up=gemm.layer in set_up)
    if not ledger.warming_up:
        ledger.steps.append(ledger.step)
        ledger.flops = Counter()
        for gemm in gemms:
            if not gemm.node.recomputed:
                ledger.flops[gemm.layer if gemm.in_fp8 else ""] += gemm.flops * sampled.runs(gemm.node)
        _compare_sizes(ledger, in_fp8)
        for name in set_up:
            # As for a first layer, whose input needs no gradient.
            if not any(gemm.layer == name and gemm.kind == "dgrad" for gemm in gemms):
                ledger.not_due[name].add("dgrad")
    return in_fp8


def _audit_gemm(ledger: StepLedger, gemm: Gemm, *, set_up: bool) -> None:
    name, precision = gemm.layer, ledger.order.precision
    selected = ledger.is_selected(name)
    wanted = set_up if precision is None else precision != BASELINE and selected and not ledger.warming_up
    operands = gemm.node.inputs[:2]
    if wanted and not set_up and gemm.weight is not None:
        if gemm.kind == "fprop" and (width := _odd_side(gemm)):
            ledger.left_out[name] = f"not in FP8: a side of {width} does not divide by {FP8_MULTIPLE}"
        wanted = name not in ledger.left_out
    if not ledger.warming_up:
        if ledger.wanted.get(name, wanted) != wanted:
            ledger.checked[name].clear()
        ledger.wanted[name] = wanted
    if gemm.casts or gemm.unjudged:
        ledger.backends.add("jax")
        if not wanted:
            ledger.note("audit", name, gemm.kind, "should run in BF16 but ran in FP8")
        elif gemm.unjudged == ONE_OPERAND and precision and ledger.recipe and ledger.recipe.in_fp8(gemm.kind):
            uncast = f"has only one operand in FP8, where {ledger.recipe.name} casts both"
            ledger.note_unless_accepted("audit", name, gemm.kind, uncast)
        elif gemm.in_fp8 and ledger.recipe:
            for cast in gemm.casts:
                ledger.note("audit", name, cast.role, departure(cast, gemm, ledger.recipe, ordered=bool(precision)))
        return
    ran_in = " and ".join(sorted({PRECISIONS.get(each.dtype, each.dtype) for each in operands}))
    if wanted and precision and ledger.recipe and ledger.recipe.in_fp8(gemm.kind):
        ledger.left_out_of_fp8(name, gemm.kind, ran_in)
    elif precision == BASELINE and selected and ran_in != "BF16" and gemm.kind == "fprop":
        ledger.note("audit", name, gemm.kind, f"should run in BF16 but ran in {ran_in}, so this is no BF16 baseline")
    elif not ledger.warming_up and (gemm.kind != "fprop" or not wanted):
        ledger.ran_outside_fp8(name, gemm.kind, ran_in)


def _odd_side(gemm: Gemm) -> int:
    """K or N of an fprop, if the tensor cores cannot take it. Otherwise 0."""
    weight = gemm.node.inputs[gemm.weight_side]
    return next((side for side in (gemm.depth, weight.size // gemm.depth) if side % FP8_MULTIPLE), 0)


def _compare_sizes(ledger: StepLedger, gemms: list[Gemm]) -> None:
    """A layer's three GEMMs multiply as many pairs of numbers each, unless one of them drops some."""
    sizes: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for gemm in gemms:
        if gemm.weight is not None and not gemm.node.recomputed:
            sizes[gemm.layer][gemm.kind].append(gemm.flops)
    for name, kinds in sizes.items():
        if all(len(each) == 1 for each in kinds.values()):
            largest = max(kinds, key=kinds.__getitem__)
            for kind, (flops,) in kinds.items():
                if (share := flops / kinds[largest][0]) < 1:
                    ledger.not_judged(name, f"its {kind} covers {share:.1%} of the products of its {largest}")


def judge_arithmetic(
    ledger: StepLedger, gemms: list[Gemm], sampled: Sampled, devices: list[Any], is_unprimed: Callable[[Cast], bool]
) -> None:
    if not gemms:
        return
    declared = JaxRecipe(recipe=ledger.recipe or recipe_of(gemms))
    casts = dict.fromkeys(cast for gemm in gemms for cast in gemm.casts)
    readings = {cast: _judge_cast(ledger, cast, sampled, declared, unprimed=is_unprimed(cast)) for cast in casts}
    for gemm in gemms:
        accumulation = _accumulation(gemm, devices[0])
        found = [(at, agreement_of(each, declared, accumulation, len(devices))) for at, each in sampled.of(gemm.node)]
        judged = [(at, agreement) for at, agreement in found if agreement]
        one, other = (readings[cast] for cast in gemm.casts)
        if not (judged and one and other):
            continue
        at, worst = max(judged, key=lambda pair: (not pair[1].ok, pair[1].excess))
        reading = Reading(math.hypot(one.error, other.error), one.gain * other.gain, False, worst, {})
        if not worst.ok:
            ledger.note("layers", gemm.layer, gemm.kind, _at(at) + worst.describe())
        elif not ledger.warming_up:
            ledger.judge(ledger.step, gemm.layer, gemm.kind, reading)
        if not any(map(is_unprimed, gemm.casts)):
            ledger.measure(gemm.layer, {f"{gemm.kind}/error": reading.error, f"{gemm.kind}/gain": reading.gain})


def _judge_cast(
    ledger: StepLedger, cast: Cast, sampled: Sampled, declared: JaxRecipe, *, unprimed: bool
) -> CastReading | None:
    """The reading that keeps the least signal. While the scale is unprimed, that is only warned of."""
    readings = [(at, reading) for at, each in sampled.of(cast.node) if (reading := read_cast(cast, each, declared))]
    for at, reading in readings:
        ledger.note("layers", cast.layer, cast.role, reading.problem and _at(at) + reading.problem)
    worst = min((reading for _, reading in readings), key=lambda each: each.gain, default=None)
    if worst is None:
        return None
    if not unprimed:
        ledger.measure(cast.layer, worst.ranges)
        return worst
    if not worst.gain >= LEAST_GAIN:
        loss = f"{cast.layer} {cast.role} keeps {worst.gain:.0%} of its signal at step {ledger.step}"
        ledger.remarks.setdefault("priming", (Status.WARN, f"{loss}: delayed scaling starts with an empty history"))
    return worst if worst.error <= COARSE_ERROR / 2 else replace(worst, error=0.0, gain=1.0)


def _at(index: tuple[int, ...]) -> str:
    return f"at index {list(index)} of the loops and devices around it, " if index else ""


def _accumulation(gemm: Gemm, device: Any) -> Accumulation:
    """XLA lets the tensor cores keep the whole sum, unless the product asks for more than the default precision."""
    capability = str(getattr(device, "compute_capability", ""))
    model = {"8.9": "ada", "9.0": "hopper", "gfx942": "cdna3"}.get(capability.partition(":")[0], "fp32")
    fast = all(str(each).endswith("DEFAULT") for each in _precisions(gemm))
    return Accumulation(model, None if fast else CUBLAS_PROMOTION)


def _precisions(gemm: Gemm) -> tuple[object, ...]:
    precision = gemm.node.params["precision"]
    return precision if isinstance(precision, tuple) else ()
