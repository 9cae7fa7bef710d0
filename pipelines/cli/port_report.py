"""What `fp8gate port` does, and what it tells of it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8gate.conf.serving import Weights
from fp8gate.pipelines.runtime.progress import Meter
from fp8gate.stages.serving.checkpoint.activation_ranges import Calibration, calibrate_folder
from fp8gate.stages.serving.checkpoint.convert import Rows, change_flavour, quantise_checkpoint, ragged_layers
from fp8gate.stages.serving.checkpoint.destination import require_free
from fp8gate.stages.serving.checkpoint.find_scales import Scaled, find_scales
from fp8gate.stages.serving.checkpoint.quantization_config import BLOCK, Scheme
from fp8gate.stages.serving.checkpoint.reader import CONFIG, Checkpoint, open_checkpoint
from fp8gate.stages.serving.checkpoint.select_layers import select_layers
from fp8gate.stages.training.environment import choose_device
from fp8gate.validation.errors import CannotJudge, SettingNeeded
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.wording import some

FNUZ_AND_LOADERS = (
    "the FNUZ dtypes need safetensors 0.8 to be read; the FP8 layers of vLLM and transformers take OCP only, so serve "
    "from the OCP checkpoint, which vLLM shifts by itself on MI300"
)
CURES = {
    "data": "calibrate on less text, or on token files alone",
    "data.dtype": "save it as .npy",
    "data.field": "choose one with --field",
    "data.tokenizer": "copy its files there, or calibrate on tokens",
    "device": "leave out --device cuda",
    "model.trust_remote_code": "if you trust it, add --trust-remote-code",
}
"""What takes the place of a flow's setting here."""
NAMED = 5
FEW_TOKENS = 2048
"""Below this, calibration will have missed much of what the model meets."""


@dataclass(frozen=True, kw_only=True)
class Calibrating:
    data: Path
    field: str
    tokens: int
    length: int
    device: str
    trust_remote_code: bool


@dataclass(frozen=True)
class Quantising:
    weights: Weights
    static: bool
    kv_cache: bool
    exclude: Sequence[str]
    calibrating: Calibrating | None
    asked: str | None
    """A flag that the user gave, which makes no sense for an FP8 source."""


def port(path: Path, destination: Path, flavour: str, quantising: Quantising) -> Report:
    # transformers imports torchao, which complains of GPU libraries that a port never needs.
    for noisy in ("torchao", "torch.utils._pytree"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    source = open_checkpoint(path)
    require_free(destination, source)
    scaled = find_scales(source)
    if scaled and quantising.asked:
        raise CannotJudge(f"{path} is in FP8 already, so {quantising.asked} does not apply; start from its BF16 form")
    with Meter() as meter:
        if scaled:
            _begin(meter, source)
            rows = change_flavour(source, scaled, destination, flavour, meter.advance)
            findings = list(_changed(source, scaled, flavour, rows))
        else:
            rows, findings = _quantise(source, destination, flavour, quantising, meter)
    if flavour == "fnuz":
        findings.append(_finding("loaders", Status.WARN, FNUZ_AND_LOADERS))
    if left := [each.name for each in source.companions()[1]]:
        findings.append(
            _finding("files", Status.WARN, f"subfolders and other weights are not copied: {some(left, NAMED)}")
        )
    return Report(
        findings, extra={"source": str(path), "destination": str(destination), "to": flavour, "tensors": rows}
    )


def _begin(meter: Meter, source: Checkpoint) -> None:
    meter.expect(sum(each.size for each in source.tensors.values()))
    meter.begin(f"writing {len(source.tensors):,} tensors")


def _changed(source: Checkpoint, scaled: Scaled, flavour: str, rows: Rows) -> Iterator[Finding]:
    values, changed = (sum(row[key] for row in rows.values()) for key in ("values", "changed"))
    route = f"{scaled.flavour.upper()} to {flavour.upper()}"
    kept = f"{changed:,} of {values:,} values changed" if changed else f"all {values:,} values kept"
    message = f"{route}: {len(rows):,} FP8 tensors and {len(scaled.static):,} static scales, {kept}"
    yield _finding("flavour", Status.WARN if changed else Status.PASS, message, value=changed)
    for name, row in sorted(rows.items(), key=lambda item: -item[1]["changed"]):
        if row["changed"]:
            size = f"by at most {row['largest_change']:.3g}" if row["largest_change"] else "from infinity to NaN"
            message = f"{row['changed']:,} of {row['values']:,} values cannot be kept, and change {size}"
            yield _finding("values", Status.WARN, message, name, value=row["changed"], details=row)
        if row["nans"]:
            message = f"{row['nans']:,} values are NaN in the source, and stay so"
            yield _finding("nan", Status.WARN, message, name, value=row["nans"])
    said = source.quantization.get("fmt")
    if isinstance(said, str) and said.endswith("fnuz") != (scaled.flavour == "fnuz"):
        message = (
            f"the source's config says {said} but its tensors are labelled {scaled.flavour.upper()}, which was "
            "followed; if they were relabelled without rescaling, every weight is wrong by a factor of 2"
        )
        yield _finding("label", Status.WARN, message)
    if source.config is not None and not source.quantization:
        yield _finding("label", Status.WARN, f"{CONFIG} has no quantization_config, so loaders will ignore the scales")


def _quantise(
    source: Checkpoint, destination: Path, flavour: str, asked: Quantising, meter: Meter
) -> tuple[Rows, list[Finding]]:
    scheme = Scheme(weights=asked.weights, static=asked.static, kv_cache=asked.kv_cache)
    selection, amaxes, findings = select_layers(source, asked.exclude), {}, []
    if settings := asked.calibrating:
        if source.config is None:
            raise CannotJudge(f"calibration runs the model, so it needs a Hugging Face folder with its {CONFIG}")
        meter.say(f"calibrating on {settings.data}")
        seen = _calibrate(source, settings)
        amaxes = seen.amaxes(selection.layers, scheme)
        cached = sum(not name.endswith(".input_scale") for name in amaxes)
        message = f"{len(amaxes) - cached} activation and {cached} KV-cache scales from {seen.tokens:,} tokens"
        few = seen.tokens < FEW_TOKENS
        message += "; that is few, so expect clipping" * few
        findings.append(_finding("calibration", Status.WARN if few else Status.PASS, message, value=seen.tokens))
    _begin(meter, source)
    rows = quantise_checkpoint(source, selection, scheme, amaxes, destination, flavour, meter.advance)
    share = sum(row["values"] for row in rows.values()) / sum(each.count for each in source.tensors.values())
    worst = max(rows, key=lambda name: rows[name]["error"])
    message = (
        f"{len(rows):,} layers, {share:.0%} of the parameters, are now {flavour.upper()} E4M3 with {scheme}; "
        f"the largest weight error is {rows[worst]['error']:.1%}, in {worst}"
    )
    findings.append(_finding("quantised", Status.PASS, message, value=share, details={"ignored": selection.ignored}))
    if stacked := [name for name in selection.ignored if name.endswith("experts")]:
        message = f"experts that are stacked in one tensor stay in BF16: {some(stacked, NAMED)}"
        findings.append(_finding("experts", Status.WARN, message))
    if scheme.weights == "block" and (ragged := ragged_layers(source, selection)):
        message = (
            f"{len(ragged)} layers, such as {ragged[0]}, do not divide into {BLOCK}x{BLOCK} blocks; transformers needs "
            "dequantize=True to run them and vLLM may refuse them, so prefer --weights channel"
        )
        findings.append(_finding("blocks", Status.WARN, message))
    return rows, findings


def _calibrate(source: Checkpoint, settings: Calibrating) -> Calibration:
    try:
        return calibrate_folder(
            source.path,
            settings.data,
            field=settings.field,
            tokens=settings.tokens,
            length=settings.length,
            device=choose_device(settings.device),
            trust_remote_code=settings.trust_remote_code,
        )
    except SettingNeeded as error:
        raise CannotJudge(f"{error.cause}; {CURES.get(error.setting, error.cure)}") from error


def _finding(check: str, status: Status, message: str, subject: str = "checkpoint", **rest: Any) -> Finding:
    return Finding("port", check, subject, status, message, **rest)
