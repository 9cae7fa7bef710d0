"""Hugging Face causal language models and tokenizers."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fp8gate.conf.workload import HuggingFaceConfig
from fp8gate.stages.training.data.corpus import Tokenizer
from fp8gate.validation.errors import CannotJudge, SettingNeeded


def load_model(config: HuggingFaceConfig, vocabulary: int | None) -> nn.Module:
    """In FP32. `vocabulary` is the data's, which the model must cover."""
    trust = {"trust_remote_code": config.trust_remote_code}
    with _transformers(f"model {config.name}") as transformers:
        own, unknown = transformers.AutoConfig.from_pretrained(
            config.name, return_unused_kwargs=True, **trust, **config.config
        )
        if unknown := [key for key in unknown if key in config.config]:
            raise CannotJudge(f"the config of {config.name} has no key {unknown[0]!r}")
        own.use_cache = False
        causal = transformers.AutoModelForCausalLM
        if config.pretrained:
            model = causal.from_pretrained(config.name, config=own, dtype=torch.float32, use_safetensors=True, **trust)
        else:
            model = causal.from_config(own, dtype=torch.float32, **trust)
    if vocabulary and (known := model.get_input_embeddings().weight.shape[0]) < vocabulary:
        raise CannotJudge(
            f"{config.name} knows {known} tokens and the data has {vocabulary}; see data.tokenizer or data.vocabulary"
        )
    loaded: nn.Module = model
    return loaded


def load_tokenizer(name: str, *, trust_remote_code: bool) -> Tokenizer:
    with _transformers(f"tokenizer {name}") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        cure = "name one with data.tokenizer, or use data.tokenizer=bytes"
        raise SettingNeeded(f"{name} has no tokenizer", "data.tokenizer", cure)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(texts: list[str]) -> list[list[int]]:
        return [ids + end for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]]

    return Tokenizer(encode, len(tokenizer))


@contextmanager
def _transformers(what: str) -> Iterator[Any]:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise CannotJudge(f"{what} needs transformers (the `hf` extra): {error}") from error
    try:
        yield transformers
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            cure = "if you trust it, set model.trust_remote_code=true"
            raise SettingNeeded(f"{what} needs its own code", "model.trust_remote_code", cure) from error
        raise CannotJudge(f"cannot load {what}: {str(error).strip().splitlines()[0]}") from error
