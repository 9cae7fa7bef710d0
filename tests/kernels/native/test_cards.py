"""What the native backend makes of each kind of card."""

import pytest
import torch

from fp8gate.kernels.backends import Unsupported, open_backend
from fp8gate.kernels.recipes import RECIPES, recipe_named

from .conftest import pretend


@pytest.mark.parametrize(
    ("architecture", "asked", "flavour", "dtype"),
    [
        ("gfx942:sramecc+:xnack-", "ocp", "fnuz", torch.float8_e4m3fnuz),
        ("gfx942:sramecc+:xnack-", "fnuz", "fnuz", torch.float8_e4m3fnuz),
        ("gfx950:sramecc+:xnack-", "ocp", "ocp", torch.float8_e4m3fn),
    ],
)
def test_on_rocm_the_architecture_picks_the_flavour(monkeypatch, architecture, asked, flavour, dtype):
    pretend(monkeypatch, "7.0", architecture)
    backend = open_backend("native", recipe_named("tensorwise", flavour=asked), "cuda")
    assert backend.recipe.flavour == flavour
    assert ("fnuz" in backend.label) == (flavour == "fnuz")
    assert backend.quantise(torch.ones(16, 16), "input").data.dtype == dtype


@pytest.mark.parametrize(
    ("hip", "architecture", "recipe", "reason"),
    [
        ("7.0", "gfx950", recipe_named("tensorwise", flavour="fnuz"), "has no fnuz formats"),
        ("7.0", "gfx90a", RECIPES["tensorwise"], "needs FP8 tensor cores"),
        ("7.0", "gfx942", RECIPES["blockwise"], "Hopper only"),
        (None, "", recipe_named("tensorwise", flavour="fnuz"), "has no fnuz formats"),
    ],
)
def test_what_a_card_lacks_is_refused(monkeypatch, hip, architecture, recipe, reason):
    pretend(monkeypatch, hip, architecture)
    with pytest.raises(Unsupported, match=reason):
        open_backend("native", recipe, "cuda")
