"""`train.py` without a GPU: a tiny Llama on Python's own library, and a stand-in for torchtitan's device."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from torchtitan.tools import utils

# The rest of torchtitan copies these two when it is imported.
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), lambda *_: None),
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1),
    memory_stats=lambda _: {},
)

from datasets import Dataset  # noqa: E402
from torchtitan.components.tokenizer import BaseTokenizer  # noqa: E402
from torchtitan.hf_datasets import DatasetConfig  # noqa: E402
from torchtitan.hf_datasets.text_datasets import DATASETS  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402

PIECE = 256
"""Characters in a document."""


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, tokenizer_path):
        super().__init__()

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")

    def get_vocab_size(self):
        return 256


def documents(part):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    pieces = [text[start : start + PIECE] for start in range(0, len(text), PIECE)]
    return Dataset.from_dict({"text": [each for i, each in enumerate(pieces) if (i % 64 == 0) == (part == "held_out")]})


def tiny():
    config = llama3_debugmodel()
    model = config.model_spec.model
    del model.layers[2:]
    for layer in model.layers:
        # FlexAttention has no backward pass on a CPU.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    for part in ("train", "held_out"):
        DATASETS[part] = DatasetConfig(path=part, loader=documents, sample_processor=lambda sample: sample["text"])
    config.tokenizer, config.model_spec.state_dict_adapter = Bytes.Config(), None
    config.dataloader.dataset, config.validator.dataloader.dataset = "train", "held_out"
    config.training.local_batch_size, config.training.seq_len = 4, 64
    return config


if __name__ == "__main__":
    from train import main

    main()
