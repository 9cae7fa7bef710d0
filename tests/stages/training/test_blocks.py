import pytest

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.training.linear_layers import Layout
from fp8gate.stages.training.models.llama import Llama
from fp8gate.stages.training.models.moe import MoeDecoder
from fp8gate.validation.errors import CannotJudge


def blocks_in_fp8(first, last, model="tiny"):
    ends = [f"layers.first_blocks_in_bf16={first}", f"layers.last_blocks_in_bf16={last}"]
    config = load_config([f"model={model}", "model.layers=12", *ends])
    selected, left_out = Layout((MoeDecoder if model == "moe" else Llama)(config.model, 256)).select(config.layers, 1)
    assert not left_out
    return sorted({int(name.split(".")[1]) for name in selected})


@pytest.mark.parametrize("model", ["tiny", "moe"])
@pytest.mark.parametrize(("first", "last"), [(0, 0), (2, 0), (0, 1), (2, 1)])
def test_the_blocks_at_the_ends_stay_in_bf16(first, last, model):
    assert blocks_in_fp8(first, last, model) == list(range(first, 12 - last))


def test_some_block_must_be_left():
    with pytest.raises(CannotJudge, match="leave none of the model's 12 blocks"):
        blocks_in_fp8(6, 6)
