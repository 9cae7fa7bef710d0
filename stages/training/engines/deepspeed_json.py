"""DeepSpeed's settings: the user's JSON file, held to what the run says."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fp8gate.conf.deepspeed import DeepSpeedConfig
from fp8gate.conf.schema import Config
from fp8gate.stages.training.workload import ADAM_BETAS
from fp8gate.validation.errors import CannotJudge

USUAL_STAGE = 2
ADAM_EPSILON = 1e-8
LARGEST_FILE = 1 << 20
PASSED_ON = (
    "zero_optimization",
    "zero_allow_untested_optimizer",
    "bf16",
    "communication_data_type",
    "data_types",
    "prescale_gradients",
    "gradient_predivide_factor",
)
IGNORED = (
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger"),
    *("tensorboard", "wandb", "comet", "csv_monitor", "checkpoint", "aio", "activation_checkpointing"),
    "zero_force_ds_cpu_optimizer",
)
"""Logging, and settings of parts of DeepSpeed that an arm never calls. None changes a number."""
REFUSED = {
    "fp16": "the baseline must be BF16",
    "amp": "the baseline must be BF16",
    "torch_autocast": "fp8gate enters autocast itself",
    "scheduler": "the run has its own schedule; see train.learning_rate_warmup",
}


def deepspeed_settings(config: Config, engine: DeepSpeedConfig, batch_size: int) -> dict[str, Any]:
    """Raises `CannotJudge`, naming every setting of the file that contradicts the run."""
    given = _read(Path(engine.config)) if engine.config else {}
    zero = given.get("zero_optimization", {})
    stage = engine.zero or zero.get("stage", USUAL_STAGE)
    fixed = for_batch(
        {"gradient_clipping": config.train.gradient_clip}, batch_size, engine.ranks, config.train.accumulation
    )
    problems = [*_differences(given, fixed), *_of_zero(zero, stage), *_of_optimiser(given.get("optimizer"), config)]
    for key, value in given.items():
        if key not in (*fixed, *PASSED_ON, *IGNORED, "optimizer") and _is_on(key, value):
            problems.append(f"{key} cannot be used: {REFUSED.get(key, 'fp8gate does not know what it does to a run')}")
    if problems:
        raise CannotJudge(f"{engine.config} contradicts the run: {'; '.join(problems)}")
    own = {"zero_optimization": zero | {"stage": stage}, "zero_force_ds_cpu_optimizer": False}
    return {key: given[key] for key in PASSED_ON if key in given} | fixed | own


def for_batch(settings: Mapping[str, Any], size: int, ranks: int, accumulation: int) -> dict[str, Any]:
    micro = max(1, size // (ranks * accumulation))
    return {
        **settings,
        "train_batch_size": micro * ranks * accumulation,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": accumulation,
    }


def _read(file: Path) -> dict[str, Any]:
    """Without the settings that are `auto` or null, which the run fills in."""

    def section(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"{twice[0]} is given twice")
        return {key: value for key, value in pairs if value not in ("auto", None)}

    try:
        with file.open("rb") as stream:
            if len(text := stream.read(LARGEST_FILE + 1)) > LARGEST_FILE:
                raise ValueError("it is larger than 1 MiB")
        given = json.loads(text, object_pairs_hook=section)
    except (OSError, ValueError, RecursionError) as error:
        raise CannotJudge(f"cannot read engine.config {file}: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(given, dict):
        raise CannotJudge(f"engine.config {file} must hold a JSON object")
    if "bfloat16" in given:  # DeepSpeed's older name, which it reads only in the absence of the newer.
        given.setdefault("bf16", given.pop("bfloat16"))
    for key in ("zero_optimization", "bf16", "optimizer"):
        if not isinstance(given.get(key, {}), dict):
            raise CannotJudge(f"{key} in {file} must be a JSON object, got {given[key]!r}")
    return given


def _is_on(key: str, value: Any) -> bool:
    """A scheduler whose every parameter is `auto` leaves the schedule to the run."""
    if not isinstance(value, dict):
        return bool(value)
    return bool(value.get("params") if key == "scheduler" else value.get("enabled", value and key not in REFUSED))


def _differences(given: Mapping[str, Any], run: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, ours in run.items():
        theirs = given.get(key, ours)
        if theirs != ours or isinstance(theirs, bool) != isinstance(ours, bool):
            yield f"{prefix}{key} is {json.dumps(theirs)}, but the run has {json.dumps(ours)}"


def _of_zero(zero: Mapping[str, Any], stage: object) -> Iterator[str]:
    if type(stage) is not int or stage not in (1, 2, 3):
        yield f"zero_optimization.stage is {stage!r}, but must be 1, 2 or 3"
    yield from _differences(zero, {"stage": stage, "elastic_checkpoint": False}, "zero_optimization.")
    for key in ("offload_optimizer", "offload_param"):
        if isinstance(zero.get(key), dict) and zero[key].get("device") == "nvme":
            yield f"zero_optimization.{key} cannot use nvme, whose state a checkpoint would miss; use cpu"


def _of_optimiser(section: Mapping[str, Any] | None, config: Config) -> Iterator[str]:
    """The run builds its own, so the file may only describe that one."""
    if not section:
        return
    given = section.get("params", {})
    if config.optimiser or str(section.get("type")).lower() not in ("adamw", "adam") or not isinstance(given, dict):
        yield "optimizer may only describe the built-in AdamW; name any other under the run's `optimiser` alone"
        return
    ours = {"lr": config.train.learning_rate, "weight_decay": config.train.weight_decay, "betas": list(ADAM_BETAS)}
    ours |= {"eps": ADAM_EPSILON, "adam_w_mode": True, "amsgrad": False, "bias_correction": True}
    yield from _differences(given, ours, "optimizer.params.")
