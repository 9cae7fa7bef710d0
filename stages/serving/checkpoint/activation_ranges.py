"""The largest magnitudes that a model's activations and KV cache reach on the user's data."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8gate.conf.workload import HuggingFaceConfig, TokensConfig
from fp8gate.kernels.blocks import amax
from fp8gate.stages.serving.checkpoint.quantization_config import Scheme
from fp8gate.stages.serving.checkpoint.stacked_experts import in_model
from fp8gate.stages.serving.served_model import Served
from fp8gate.stages.training.data.corpus import Corpus, text_corpus
from fp8gate.stages.training.data.documents import TOKEN_SUFFIXES, files_under, read_documents
from fp8gate.stages.training.data.token_files import token_corpus
from fp8gate.stages.training.data.windows import Windows
from fp8gate.stages.training.models.hugging_face import load_model, load_tokenizer
from fp8gate.validation.errors import CannotJudge


@dataclass(frozen=True)
class Calibration:
    inputs: dict[str, float]
    """By linear layer. One that no token reached is absent."""
    cache: dict[str, float]
    """By attention module, with `.k` or `.v` appended. Latent attention has only `.k`."""
    tokens: int

    def input_amax(self, layer: str) -> float:
        if (own := layer if layer in self.inputs else in_model(layer)) not in self.inputs:
            raise CannotJudge(
                f"no calibration token reached a linear layer named {layer}, so it has no static scale; "
                "calibrate on more tokens, exclude the layer, or use dynamic activations"
            )
        return self.inputs[own]

    def amaxes(self, layers: Sequence[str], scheme: Scheme) -> dict[str, float]:
        """Under the names that their scales have in a checkpoint."""
        if scheme.kv_cache and not self.cache:
            raise CannotJudge("the model's attention is not torch's, so its KV cache cannot be seen; add --no-kv-cache")
        inputs = {f"{name}.input_scale": self.input_amax(name) for name in layers if scheme.static}
        # Loaders expect both scales, even where one cache holds keys and values.
        cache = {f"{name[:-1]}v": value for name, value in self.cache.items()} | self.cache
        return inputs | {f"{name}_scale": value for name, value in cache.items() if scheme.kv_cache}


@torch.no_grad()
def calibrate(served: Served, batches: Iterable[Tensor]) -> Calibration:
    """The model runs in BF16."""
    seen: dict[str, Tensor] = {}

    def record(name: str, x: Tensor, y: Tensor) -> Tensor:
        if x.numel():
            seen[name] = torch.maximum(amax(x), seen[name]) if name in seen else amax(x)
        return y

    tokens = 0
    for batch in batches:
        served.logits(batch, watcher=record)
        tokens += batch.numel()
    inputs: dict[str, float] = {}
    cache: dict[str, float] = {}
    for name, value in seen.items():
        if not math.isfinite(value):
            raise CannotJudge(f"in BF16 the input of {name} is already NaN or infinite, so it cannot be calibrated")
        (inputs if name in served.layout.plain else cache)[name] = float(value)
    return Calibration(inputs, cache if served.sees_whole_cache else {}, tokens)


def calibrate_folder(
    folder: Path, data: Path, *, field: str, tokens: int, length: int, device: torch.device, trust_remote_code: bool
) -> Calibration:
    """Of a Hugging Face model. The data's held-out part, on which the serving stage judges, is left alone."""
    corpus = _corpus(data, field, str(folder), tokens, trust_remote_code)
    config = HuggingFaceConfig(
        kind="hf", name=str(folder), pretrained=True, trust_remote_code=trust_remote_code, config={}
    )
    model: Any = load_model(config, None)
    longest = getattr(model.config, "max_position_embeddings", None) or length
    windows = Windows(corpus.train, min(length, longest, max(map(len, corpus.train)) - 1))
    batches, known = list(_spread(windows, tokens)), model.get_input_embeddings().num_embeddings
    if (largest := max(int(each.max()) for each in batches)) >= known:
        raise CannotJudge(f"{data} holds the token {largest}, but the model knows only {known}")
    # A served prompt opens with this token, on which many models put their largest activations.
    if isinstance(opening := getattr(model.config, "bos_token_id", None), int) and 0 <= opening < known:
        batches[0][0, 0] = opening
    return calibrate(Served(model, device), batches)


def _corpus(data: Path, field: str, tokenizer: str, tokens: int, trust_remote_code: bool) -> Corpus:
    if any(file.suffix in TOKEN_SUFFIXES for file in files_under(data)):
        corpus = token_corpus(TokensConfig(kind="tokens", path=str(data), dtype=None, vocabulary=None))
    else:
        documents = read_documents(data, field)
        corpus = text_corpus(documents, load_tokenizer(tokenizer, trust_remote_code=trust_remote_code), tokens)
    if max(map(len, corpus.train)) < 3:
        raise CannotJudge(f"{data} holds no text to calibrate on")
    return corpus


def _spread(windows: Windows, tokens: int) -> Iterator[Tensor]:
    count = min(len(windows), -(-tokens // windows.length))
    return (windows[int(index)][None, :-1] for index in np.arange(count) * len(windows) // count)
