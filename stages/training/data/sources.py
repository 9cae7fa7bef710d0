"""From a config to batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, default_collate

from fp8gate.conf.schema import Config
from fp8gate.conf.workload import CustomConfig, HuggingFaceConfig, TextConfig, TokensConfig
from fp8gate.stages.training import import_target
from fp8gate.stages.training.data.corpus import BYTES_PER_TOKEN, Corpus, python_source, text_corpus
from fp8gate.stages.training.data.digests import tensors_digest
from fp8gate.stages.training.data.documents import read_documents
from fp8gate.stages.training.data.token_files import token_corpus
from fp8gate.stages.training.data.windows import Shuffled, Windows
from fp8gate.stages.training.models.hugging_face import load_tokenizer
from fp8gate.stages.training.seeding import reseed
from fp8gate.validation.errors import CannotJudge

SAMPLED_STEPS = 16
"""Of the user's own batches: their hash and the search for held-out rows cover this many."""


@runtime_checkable
class Batches(Protocol):
    """A batch is a tensor, or tuples, lists and dicts of tensors, with one example per row."""

    def train(self, seed: int, step: int) -> Any: ...

    def held_out(self) -> Iterable[Any]: ...


@dataclass(frozen=True, kw_only=True)
class Source:
    batches: Batches
    batch_size: int
    digest: str
    sequence_length: int | None = None
    """None where an example is not a run of tokens."""
    vocabulary: int | None = None
    examples: int | None = None
    """To train on, if that is known."""


def open_source(config: Config) -> Source:
    if isinstance(config.data, CustomConfig):
        return _custom(config, config.data)
    corpus = token_corpus(config.data) if isinstance(config.data, TokensConfig) else _text(config, config.data)
    train, held_out = (Windows(part, config.train.sequence_length) for part in (corpus.train, corpus.held_out))
    return Source(
        batches=Shuffled(train, held_out, config.train, torch.stack),
        batch_size=config.train.batch_size,
        digest=corpus.digest,
        sequence_length=config.train.sequence_length,
        vocabulary=corpus.vocabulary,
        examples=len(train),
    )


def held_out_size(source: Source) -> tuple[int | None, int | None]:
    """In tokens, or else, where an example is not a run of tokens, in examples."""
    tokens = examples = 0
    for batch in source.batches.held_out():
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]
        examples += len(tensors[0]) if tensors else 0
        if tensors and not any(each.is_floating_point() for each in tensors):
            tokens += max((each.numel() for each in tensors if each.ndim == 2), default=0)
    if source.sequence_length:
        return examples * source.sequence_length, None
    return (tokens, None) if tokens else (None, examples)


def _text(config: Config, data: TextConfig) -> Corpus:
    hub = config.model if isinstance(config.model, HuggingFaceConfig) else None
    name = data.tokenizer or (hub.name if hub and hub.pretrained else None) or "bytes"
    tokenizer = None if name == "bytes" else load_tokenizer(name, trust_remote_code=bool(hub and hub.trust_remote_code))
    wanted = (
        config.train.batch_size * config.train.sequence_length * max(config.train.steps, config.stability.long_steps)
    )
    if data.path:
        return text_corpus(read_documents(Path(data.path), data.field), tokenizer, wanted)
    return text_corpus(python_source(wanted * (BYTES_PER_TOKEN if tokenizer else 1)), tokenizer, wanted)


def _custom(config: Config, data: CustomConfig) -> Source:
    """The target gives `Batches`, or two datasets or their loaders: one to train on and one held out."""
    cpu = torch.device("cpu")
    reseed(cpu, 0)
    batches, examples = import_target.bind("data", data.call)(), None
    if isinstance(batches, tuple | list) and len(batches) == 2:
        (train, collate), (held_out_part, _) = (_indexed(part, config, data) for part in batches)
        examples, batches = len(train), Shuffled(train, held_out_part, config.train, collate)
    if not isinstance(batches, Batches):
        raise CannotJudge(
            f"data must give two datasets, or an object with train(seed, step) and held_out(); "
            f"{data.call['_target_']} gave {type(batches).__name__}"
        )

    def batch(step: int) -> Any:
        reseed(cpu, 0, step + 1)
        return batches.train(0, step)

    held_out, sampled = (
        list(batches.held_out()),
        [batch(step) for step in range(min(SAMPLED_STEPS, config.train.steps))],
    )
    if not held_out or not (rows := _rows(sampled[0])):
        raise CannotJudge("data gave no held-out batch, or a batch without tensors")
    if tensors_digest(batch(0)) != tensors_digest(sampled[0]):
        raise CannotJudge("data gave two different batches for one seed and step, so the arms would not be paired")
    seen = {row for each in sampled for row in _rows(each)}
    if shared := sum(row in seen for each in held_out for row in _rows(each)):
        raise CannotJudge(f"{shared} held-out examples are among the first training batches; keep the two apart")
    return Source(batches=batches, batch_size=len(rows), digest=tensors_digest([held_out, sampled]), examples=examples)


def _indexed(part: Any, config: Config, data: CustomConfig) -> tuple[Any, Callable[[list[Any]], Any]]:
    """A dataset that takes an index, and what makes a batch of its examples."""
    target, collate = data.call["_target_"], default_collate
    if isinstance(loader := part, DataLoader):
        part, collate = loader.dataset, loader.collate_fn
        in_any_order = type(loader.sampler) in (SequentialSampler, RandomSampler) and loader.batch_size
        if not isinstance(part, IterableDataset) and not in_any_order:
            raise CannotJudge(
                f"data: {target} gave a DataLoader that chooses its own batches, but fp8gate draws them from the seed; "
                "give its dataset, or an object with train(seed, step) and held_out()"
            )
        if not isinstance(part, IterableDataset) and loader.batch_size != config.train.batch_size:
            raise CannotJudge(
                f"data: {target} gave a DataLoader with batches of {loader.batch_size}, but train.batch_size is "
                f"{config.train.batch_size}; set train.batch_size={loader.batch_size}, or give its dataset"
            )
    if isinstance(part, IterableDataset) or not (hasattr(part, "__len__") and hasattr(part, "__getitem__")):
        raise CannotJudge(
            f"data: {target} gave a {type(part).__name__}, which takes no index, so a step's batch could not be drawn "
            "again from its seed; give list(itertools.islice(dataset, COUNT)), or an object with train(seed, step) "
            "and held_out()"
        )
    return part, collate


def _rows(batch: Any) -> list[str]:
    """A hash of each example."""
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]
    columns = [each for each in tensors if len(each) == len(tensors[0])]
    return [tensors_digest(row) for row in zip(*columns, strict=True)]
