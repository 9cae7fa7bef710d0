"""A model's repeated blocks, and those at its ends that stay in BF16."""

from collections.abc import Sequence

from torch import nn

from fp8gate.validation.errors import CannotJudge


def block_names(model: nn.Module) -> list[str]:
    """The children of the list that holds the most parameter tensors, in order."""
    lists = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    }
    if not lists:
        return []
    name = max(lists, key=lambda name: len(list(lists[name].parameters())))
    blocks = [child for child, module in lists[name].named_children() if any(True for _ in module.parameters())]
    return [f"{name}.{child}".removeprefix(".") for child in blocks]


def at_the_ends(blocks: list[str], first: int, last: int) -> list[str]:
    """The `first` and `last` of the blocks."""
    if (first or last) and first + last >= len(blocks):
        raise CannotJudge(
            f"layers.first_blocks_in_bf16={first} and layers.last_blocks_in_bf16={last} leave none of the model's "
            f"{len(blocks)} blocks in FP8; lower them, or name layers with layers.exclude"
        )
    return blocks[:first] + blocks[len(blocks) - last :]


def ends_of(chunks: Sequence[nn.Module], first: int, last: int) -> list[str]:
    """The same among a rank's part of a model. Megatron's blocks know their place in the whole, across a pipeline."""
    blocks = [
        (f"chunk{index}.{name}" if len(chunks) > 1 else name, chunk.get_submodule(name))
        for index, chunk in enumerate(chunks if first or last else ())
        for name in block_names(chunk)
    ]
    ends = []
    for number, (name, block) in enumerate(blocks, start=1):
        place = getattr(block, "layer_number", number)
        count = getattr(getattr(block, "config", None), "num_layers", len(blocks))
        ends += [name] * (place <= first or place > count - last)
    return ends


def is_within(layer: str, blocks: list[str]) -> bool:
    return any(f"{layer}.".startswith(f"{block}.") for block in blocks)
