"""`attach` on Transformer Engine's own modules."""

import pytest
import torch
from torch import nn

from fp8gate import attach
from fp8gate.validation.findings import Status

pytestmark = pytest.mark.gpu
STEPS, WIDTH, SHAPE = 12, 256, (512, 256)
SPLITS = [128, 0, 384]


@pytest.fixture
def te():
    module = pytest.importorskip("transformer_engine.pytorch")
    yield module
    module.quantization.FP8GlobalStateManager.reset()


def build(te, recipe, *, recompute=False, cached=False, activation="swiglu", fused=False, **options):
    from transformer_engine.common import recipe as recipes

    kinds = {"delayed": recipes.DelayedScaling, "tensorwise": recipes.Float8CurrentScaling}
    definition = kinds.get(recipe, recipes.Float8BlockScaling)(**options)
    shared = {"params_dtype": torch.bfloat16, "fuse_wgrad_accumulation": fused}

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first = te.LayerNormLinear(WIDTH, WIDTH, zero_centered_gamma=True, **shared)
            self.mlp = te.LayerNormMLP(WIDTH, 512, normalization="RMSNorm", activation=activation, **shared)
            self.experts = te.GroupedLinear(len(SPLITS), WIDTH, WIDTH, bias=False, **shared)
            self.last = te.Linear(WIDTH, WIDTH, **shared)
            self.calls = 0

        def block(self, x):
            return x + self.mlp(self.first(x))

        def forward(self, x):
            self.calls += 1
            with te.autocast(enabled=recipe != "bf16", recipe=definition):
                x = te.checkpoint(self.block, x, use_reentrant=False) if recompute else self.block(x)
                return self.last(x + self.experts(x, SPLITS), is_first_microbatch=self.calls == 1 if cached else None)

    return Net().cuda()


def not_passed(found):
    return {check: each.message for check, each in found.items() if each.status is not Status.PASS}


def assert_healthy(found):
    assert found["layers"].details["unseen"] == [f"experts.1 {gemm}" for gemm in ("fprop", "dgrad", "wgrad")]
    assert {check for check, each in found.items() if each.status not in (Status.PASS, Status.WARN)} == set(), (
        not_passed(found)
    )
    assert "coverage" not in found, not_passed(found)
    assert found["audit"].value == pytest.approx(1.0)


@pytest.mark.parametrize(("recompute", "activation"), [(False, "swiglu"), (True, "gelu")])
@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise"])
def test_every_kind_of_module_passes_and_keeps_every_bit(te, loop, recipe, recompute, activation):
    alone = loop.train(
        build(te, recipe, recompute=recompute, activation=activation), STEPS, shape=SHAPE, micro_batches=2
    )
    te.quantization.FP8GlobalStateManager.reset()
    model = build(te, recipe, recompute=recompute, activation=activation)
    attachment = loop.ordered(model, recipe, STEPS)
    result = loop.train(model, STEPS, shape=SHAPE, micro_batches=2)
    found = loop.found(attachment)
    assert not_passed(found).keys() <= {"layers", "signal", "priming", "update"}, not_passed(found)
    assert found["layers"].status is Status.WARN, not_passed(found)
    assert_healthy(found)
    assert torch.equal(result, alone)


def test_a_wgrad_that_is_added_to_a_main_gradient_is_checked(te, loop):
    model = build(te, "tensorwise", fused=True)
    matrices = [each for each in model.parameters() if each.ndim == 2]
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)

    def clear(step):
        for each in matrices:
            each.main_grad = torch.zeros_like(each, dtype=torch.float32)

    attachment = loop.ordered(model, "tensorwise", 2)
    for step in range(2):
        clear(step)
        for _ in range(2):
            model(torch.randn(SHAPE, device="cuda").bfloat16().requires_grad_()).float().square().mean().backward()
        for each in matrices:
            each.grad = each.main_grad.bfloat16()
        optimiser.step()
        optimiser.zero_grad()
    found = loop.found(attachment)
    assert found["gradient_sums"].status is Status.PASS, not_passed(found)
    assert found["layers"].status is Status.WARN, not_passed(found)
    assert_healthy(found)


def test_a_compiled_model_is_probed_live(te, loop):
    model = torch.compile(build(te, "tensorwise"), backend="aot_eager")
    attachment = loop.ordered(model, "tensorwise", STEPS)
    loop.train(model, STEPS, shape=SHAPE)
    found = loop.found(attachment)
    assert found["audit"].status is Status.PASS, not_passed(found)
    assert len(found["layers"].details.get("unseen", ())) == 3, not_passed(found)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_wrapped_model_passes(te, loop, wrapper):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = build(te, "tensorwise")
        model = nn.parallel.DistributedDataParallel(model) if wrapper == "ddp" else fully_shard(model)
        attachment = loop.ordered(model, "tensorwise", STEPS)
        optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
        for _ in range(STEPS):
            model(torch.randn(SHAPE, device="cuda").bfloat16().requires_grad_()).float().square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        found = loop.found(attachment)
        assert found["layers"].status is Status.WARN, not_passed(found)
        assert_healthy(found)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("recipe", "options", "order", "check", "cause"),
    [
        (
            "tensorwise",
            {"cached": True},
            {},
            "layers",
            "last fprop, first seen at step 11: multiplies by the weight of step 1",
        ),
        ("bf16", {}, {}, "audit", "ignores the FP8 flag"),
        ("blockwise", {}, {}, "audit", "configured for blockwise"),
        ("tensorwise", {}, {"degrade": True}, "layers", "cast does not match its source"),
    ],
)
def test_a_bug_fails_with_its_cause(te, loop, recipe, options, order, check, cause):
    model = build(te, recipe, **options)
    attachment = loop.ordered(model, "tensorwise", STEPS, **order)
    loop.train(model, STEPS, shape=SHAPE)
    finding = loop.found(attachment)[check]
    assert finding.status is Status.FAIL
    assert cause in finding.message


def test_a_gemm_that_is_slightly_wrong_is_located(te, loop, monkeypatch):
    from transformer_engine.pytorch.module import layernorm_mlp

    def skewed(*args, healthy=layernorm_mlp.general_gemm, **kwargs):
        result, *rest = healthy(*args, **kwargs)
        return (result * 1.02 if kwargs.get("layout") == "NT" else result), *rest

    skewed.__wrapped__ = layernorm_mlp.general_gemm
    monkeypatch.setattr(layernorm_mlp, "general_gemm", skewed)
    model = build(te, "tensorwise")
    attachment = loop.ordered(model, "tensorwise", 1)
    loop.train(model, 1, shape=SHAPE)
    assert loop.found(attachment)["layers"].message.startswith("mlp.fc2 wgrad, first seen at step 1")


def test_a_transformer_layers_fp8_attention_is_named_and_is_no_pass(te, loop):
    from transformer_engine.common.recipe import DelayedScaling

    layer = te.TransformerLayer(
        WIDTH, 512, 2, params_dtype=torch.bfloat16, hidden_dropout=0, attention_dropout=0
    ).cuda()
    attachment, recipe = loop.ordered(layer, "delayed", 2), DelayedScaling(fp8_dpa=True)

    def call(x):
        with te.autocast(recipe=recipe):
            return layer(x)

    loop.train(layer, 2, call=call, shape=(128, 4, WIDTH))
    found = loop.found(attachment)
    assert found["unjudged"].status is Status.INCONCLUSIVE
    assert "self_attention.core_attention (FP8 attention" in found["unjudged"].message
    assert 0.5 < found["audit"].value < 1, not_passed(found)


def test_fusible_operations_stop_no_training_and_are_no_pass(te, loop):
    from transformer_engine.common.recipe import Float8CurrentScaling

    model = te.ops.Sequential(te.ops.Linear(WIDTH, WIDTH, dtype=torch.bfloat16), te.ops.GELU())
    attachment = loop.ordered(model, "tensorwise", 2)

    def call(x):
        with te.autocast(recipe=Float8CurrentScaling()):
            return model(x)

    assert loop.train(model, 2, call=call, shape=SHAPE).isfinite().all()
    found = loop.found(attachment)
    assert attachment.report().verdict == "inconclusive", not_passed(found)
    assert "unjudged" in found
    assert "probes" not in found, not_passed(found)


def test_a_backward_pass_in_high_precision_is_held_to_that(te, loop):
    from transformer_engine.common.recipe import Float8CurrentScaling

    if not hasattr(Float8CurrentScaling, "backward_override"):
        pytest.skip("needs Transformer Engine 2.15")
    model = nn.Sequential(*(te.Linear(WIDTH, WIDTH, params_dtype=torch.bfloat16) for _ in range(2)))
    attachment = attach(model)

    def call(x):
        with te.autocast(recipe=Float8CurrentScaling(backward_override="high_precision")):
            return model(x)

    loop.train(model, 2, call=call, shape=SHAPE)
    found = loop.found(attachment)
    assert attachment.report().verdict == "pass", not_passed(found)
    assert found["audit"].value == pytest.approx(1 / 3)
