import enum
import io
import os
import pickle
import sys
import types
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from fp8gate.kernels.backends.te_state import ALLOW_PICKLES, RECIPE_MODULE, load_state


class Format(enum.Enum):
    HYBRID = 1


@dataclass
class DelayedScaling:
    fp8_format: Format


class Linear(nn.Module):
    """Keeps and guards its state as Transformer Engine 2.21 does."""

    def __init__(self, held=None):
        super().__init__()
        self.held = held

    def get_extra_state(self):
        return torch.frombuffer(bytearray(pickle.dumps(self.held)), dtype=torch.uint8)

    def set_extra_state(self, state):
        assert os.environ[ALLOW_PICKLES] == "1"
        self.held = pickle.loads(state.numpy().tobytes())


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.delenv(ALLOW_PICKLES, raising=False)
    for name in ("transformer_engine", "transformer_engine.common", RECIPE_MODULE):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    for cls in (Format, DelayedScaling, Linear):
        monkeypatch.setattr(cls, "__module__", RECIPE_MODULE)
        setattr(sys.modules[RECIPE_MODULE], cls.__name__, cls)


@pytest.mark.parametrize("nested", [False, True])
def test_delayed_state_loads_and_pickles_are_not_left_allowed(nested):
    held, fresh = {"recipe": DelayedScaling(Format.HYBRID), "scale_fwd": torch.tensor([2.0])}, Linear()
    wrap = nn.Sequential if nested else lambda layer: layer
    load_state(wrap(fresh), wrap(Linear(held)).state_dict())
    assert fresh.held == held
    assert ALLOW_PICKLES not in os.environ


def test_the_users_own_setting_outlasts_a_load_that_fails(monkeypatch):
    monkeypatch.setenv(ALLOW_PICKLES, "0")
    with pytest.raises(RuntimeError, match="Missing key"):
        load_state(Linear(), {})
    assert os.environ[ALLOW_PICKLES] == "0"


def test_a_state_that_would_call_anything_else_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        load_state(Linear(), Linear(MakesAFolder()).state_dict())
    assert not (tmp_path / "made").exists()


def test_delayed_state_loads_where_megatron_has_replaced_torchs_loader_of_storages(monkeypatch):
    def safe_load_from_bytes(content):
        return torch.load(io.BytesIO(content), weights_only=True)

    safe_load_from_bytes.__module__ = name = "megatron.core.safe_globals"
    safe_load_from_bytes.__qualname__ = safe_load_from_bytes.__name__
    for each in ("megatron", "megatron.core", name):
        monkeypatch.setitem(sys.modules, each, types.SimpleNamespace(safe_load_from_bytes=safe_load_from_bytes))
    monkeypatch.setattr(torch.storage, "_load_from_bytes", safe_load_from_bytes)
    state = Linear(torch.tensor([2.0])).state_dict()
    assert name.encode() in state["_extra_state"].numpy().tobytes()
    load_state(fresh := Linear(), state)
    assert fresh.held == 2
