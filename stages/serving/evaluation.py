"""The serving stage: FP8 inference against BF16 on the same weights and held-out tokens."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fp8gate.conf.schema import Config
from fp8gate.conf.workload import CustomConfig, HuggingFaceConfig
from fp8gate.stages.serving.checkpoint.activation_ranges import calibrate
from fp8gate.stages.serving.checkpoint.find_scales import find_scales
from fp8gate.stages.serving.checkpoint.quantising import whole_groups
from fp8gate.stages.serving.checkpoint.quantization_config import Scheme
from fp8gate.stages.serving.checkpoint.reader import Checkpoint, open_checkpoint
from fp8gate.stages.serving.layer_errors import check_config, check_weights, layer_costs, name_costliest
from fp8gate.stages.serving.loading import load_weights
from fp8gate.stages.serving.served_model import BF16, Served, Variant
from fp8gate.stages.serving.variants import Fp8Model, quantise_model, read_model
from fp8gate.stages.training.data.sources import open_source
from fp8gate.stages.training.seeding import reseed
from fp8gate.stages.training.workload import Workload
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Status, worst
from fp8gate.validation.rules.serving import LEAST_WINDOWS, Answers, describe, judge_learned, judge_variant
from fp8gate.validation.stage_names import SERVING

TOKENS_PER_PASS = 2048
"""Enough to make dequantising the weights cheap, and few enough for the logits to fit."""
COST_TOKENS = 2048
"""Over which the layers' costs are estimated."""
MOST_BATCHES = 10_000


def require_servable(config: Config, workload: Workload) -> None:
    """Refuse what the stage cannot take, before anything is trained."""
    if workload.own_layers:
        raise CannotJudge("serving takes a model of plain torch layers, not one with own_layers")
    held_out_windows(config, workload)
    _given(config)


def judge_serving(
    config: Config,
    workload: Workload,
    device: torch.device,
    subject: str,
    trained: Path | None = None,
    advance: Callable[[float], None] = lambda share: None,
) -> list[Finding]:
    """`trained` holds an arm's weights. `advance` is told each share of the evaluation that is done."""
    settings, windows = config.serving, held_out_windows(config, workload)
    baseline, in_fp8 = (open_checkpoint(trained), None) if trained else _given(config)
    served = Served(_model(workload, baseline, device), device)
    first = calibrate(served, [windows[:1, :-1]])
    with_cache = [name for name in settings.variants if name.endswith("_kv")]
    cached = list(first.cache) if with_cache else []
    if in_fp8:
        scaled = find_scales(in_fp8)
        assert scaled
        fp8 = read_model(served, in_fp8, scaled, cached)
        findings = [check_weights(served, fp8.weights, subject), _coverage(served, fp8, str(in_fp8.path), subject)]
        findings += check_config(served, fp8.weights, in_fp8.quantization, subject)
    else:
        scheme = Scheme(weights=settings.weights, static=settings.activations == "static")
        seen = calibrate(served, _calibration(config, workload)) if scheme.static or cached else first
        fp8 = quantise_model(served, _layers(served, config), scheme, seen)
        findings = [_coverage(served, fp8, str(scheme), subject)]
    if unscaled := [name for name in cached if name not in fp8.cache]:
        message = f"the checkpoint has no KV-cache scale for {unscaled[0]}, so 1 is used as in vLLM; calibrate one"
        findings.append(Finding(SERVING, "kv_scales", subject, Status.WARN, message))
    for name in () if cached else with_cache:
        message = f"{describe(name)}: the model's attention is not torch's, so its cache cannot be seen"
        findings.append(Finding(SERVING, name, subject, Status.SKIPPED, f"{message}; narrow serving.variants"))
    variants = fp8.variants([name for name in settings.variants if cached or name not in with_cache], cached, device)
    return findings + _compare(config, served, variants, windows, subject, advance) if variants else findings


def _compare(
    config: Config,
    served: Served,
    variants: Mapping[str, Variant],
    windows: Tensor,
    subject: str,
    advance: Callable[[float], None],
) -> list[Finding]:
    settings, tokens = config.serving, windows[:, 1:].numel()
    answers, vocabulary = evaluate(served, variants, windows, advance)
    baseline, margin = answers.pop("bf16"), settings.margin or config.parity.margin
    if not np.isfinite(baseline.loss).all():
        raise CannotJudge("the model's loss is NaN or infinite in BF16 already")
    margins = {"loss": margin, "kl": margin, "accuracy": settings.accuracy_margin}
    margins["agreement"] = settings.agreement_margin
    findings = [judge_learned(baseline, vocabulary, config.parity.least_progress, subject=subject)]
    for name, each in answers.items():
        findings += judge_variant(name, each, baseline, tokens, margins, subject=subject)
    if finite := {name: each.kl.mean() for name, each in answers.items() if np.isfinite(each.kl).all()}:
        name, length = max(finite, key=finite.__getitem__), windows.shape[1] - 1
        sample = windows[:: max(1, tokens // COST_TOKENS), :-1].split(max(1, TOKENS_PER_PASS // 4 // length))
        findings.append(name_costliest(layer_costs(served, variants[name], sample), name, worst(findings), subject))
    return findings


@torch.no_grad()
def evaluate(
    served: Served, variants: Mapping[str, Variant], windows: Tensor, advance: Callable[[float], None]
) -> tuple[dict[str, Answers], int]:
    """Also gives the size of the vocabulary. The answers include those of `bf16`."""
    rows: dict[str, list[Tensor]] = {name: [] for name in ("bf16", *variants)}
    for batch in windows.to(served.device).split(max(1, TOKENS_PER_PASS // windows.shape[1])):
        exact = served.logits(batch[:, :-1], BF16).log_softmax(-1)
        for name in rows:
            logs = served.logits(batch[:, :-1], variants[name]).log_softmax(-1) if name in variants else exact
            rows[name] += map(_measure, logs, exact, batch[:, 1:])
        advance(len(batch) / len(windows))
    return {name: Answers(*torch.stack(each).T.cpu().numpy()) for name, each in rows.items()}, exact.shape[-1]


def _measure(logs: Tensor, exact: Tensor, targets: Tensor) -> Tensor:
    """One window's log-probabilities against BF16's, in the order of `Answers`."""
    chosen, expected = logs.argmax(-1), exact.argmax(-1)
    kl = torch.where(exact.isneginf(), 0, exact.exp() * (exact - logs)).sum(-1)
    right = chosen == targets
    each = (-logs.gather(1, targets[:, None])[:, 0], right, kl, chosen != expected, right != (expected == targets))
    return torch.stack([one.double().mean() for one in each])


def _given(config: Config) -> tuple[Checkpoint | None, Checkpoint | None]:
    """The BF16 weights, unless they are the model's own, and the FP8 checkpoint if there is one."""
    settings = config.serving
    if not settings.checkpoint:
        return None, None
    checkpoint = open_checkpoint(Path(settings.checkpoint))
    if checkpoint.config and not isinstance(config.model, HuggingFaceConfig | CustomConfig):
        raise CannotJudge(
            f"{checkpoint.path} is a Hugging Face model; add model=hf model.pretrained=true model.name=BF16_MODEL"
        )
    if not find_scales(checkpoint):
        if settings.baseline:
            raise CannotJudge(f"{checkpoint.path} is not in FP8, so it is its own baseline; drop serving.baseline")
        return checkpoint, None
    if settings.baseline:
        return open_checkpoint(Path(settings.baseline)), checkpoint
    if isinstance(config.model, CustomConfig) or getattr(config.model, "pretrained", False):
        return None, checkpoint
    raise CannotJudge(f"{checkpoint.path} is in FP8; name its BF16 weights with serving.baseline or a pretrained model")


def _model(workload: Workload, baseline: Checkpoint | None, device: torch.device) -> nn.Module:
    reseed(device, 0)
    model = workload.model()
    if getattr(getattr(model, "config", None), "quantization_config", None):
        raise CannotJudge("model.name must be the BF16 model; give its FP8 form as serving.checkpoint")
    if baseline:
        load_weights(model, baseline)
    return model


def _layers(served: Served, config: Config) -> list[str]:
    selected, _ = served.layout.select(config.layers, 1)
    if layers := whole_groups(selected, served.layout.plain.keys() - set(selected)):
        return layers
    raise CannotJudge("none of the model's linear layers would be served in FP8; see layers.include and exclude")


def _coverage(served: Served, fp8: Fp8Model, scheme: str, subject: str) -> Finding:
    parameters = dict(served.model.named_parameters())
    share = sum(each.data.numel() for each in fp8.weights.values()) / sum(map(Tensor.numel, parameters.values()))
    status, message = Status.PASS, f"{scheme}: {len(fp8.weights)} layers, {share:.0%} of the parameters, run in FP8"
    if stacked := [name for name, each in parameters.items() if each.ndim == 3 and "experts" in name]:
        status, message = Status.WARN, f"{message}; stacked experts, such as {stacked[0]}, stay in BF16 and unjudged"
    return Finding(SERVING, "coverage", subject, status, message, share)


def held_out_windows(config: Config, workload: Workload) -> Tensor:
    """`[windows, length + 1]`. The split is that of training, but more of the held-out part is read."""
    train, source = config.train, workload.data
    if source.examples:
        per_batch = train.batch_size * (source.sequence_length or _tokens(source.batches.train(0, 0)).shape[1] - 1)
        count = min(-(-config.serving.tokens // per_batch), MOST_BATCHES)
        source = open_source(replace(config, train=replace(train, evaluation_batches=count)))
    batches = list(_up_to(config.serving.tokens, source.batches.held_out()))
    if len({each.shape[1] for each in batches}) > 1:
        raise CannotJudge("serving takes held-out batches of one length")
    if len(windows := torch.cat(batches)) < LEAST_WINDOWS:
        raise CannotJudge(
            f"serving needs at least {LEAST_WINDOWS} held-out windows and has {len(windows)}; "
            "raise serving.tokens, or give more data"
        )
    return windows


def _calibration(config: Config, workload: Workload) -> Iterator[Tensor]:
    """From the training part of the data."""
    batches = (workload.data.batches.train(0, step) for step in itertools.count())
    for batch in _up_to(config.serving.calibration_tokens, batches):
        yield from batch[:, :-1].split(max(1, TOKENS_PER_PASS // batch.shape[1]))


def _up_to(tokens: int, batches: Iterable[Any]) -> Iterator[Tensor]:
    for batch in map(_tokens, batches):
        yield batch
        if (tokens := tokens - batch[:, 1:].numel()) <= 0:
            return


def _tokens(batch: Any) -> Tensor:
    if not isinstance(batch, Tensor) or batch.is_floating_point() or batch.ndim != 2 or batch.shape[1] < 2:
        raise CannotJudge("serving judges language models, whose batches are tokens [rows, length]")
    return batch.long()
