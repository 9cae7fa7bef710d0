"""A model's repeated blocks, and those at its ends that stay in BF16."""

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


def is_within(layer: str, blocks: list[str]) -> bool:
    return any(f"{layer}.".startswith(f"{block}.") for block in blocks)
