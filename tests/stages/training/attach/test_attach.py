import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from fp8gate import attach
from fp8gate.kernels.backends import open_backend
from fp8gate.kernels.quantise import quantise
from fp8gate.kernels.recipes import RECIPES
from fp8gate.validation.attestation import read_records
from fp8gate.validation.findings import Status

STEPS = 14


class Net(nn.Module):
    def __init__(self, recompute=None, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.head = nn.Linear(32, 64), nn.Linear(64, 32, bias=False), nn.Linear(32, 32)
        self.recompute, self.dropout = recompute, nn.Dropout(dropout)

    def block(self, x):
        return self.down(self.dropout(self.up(x).relu_()))

    def forward(self, x):
        y = self.block(x) if self.recompute is None else checkpoint(self.block, x, use_reentrant=self.recompute)
        return self.head(x + y)


def converted(model, library="torchao", recipe="tensorwise", names=("up", "down")):
    if library == "torchao":
        config = Float8LinearConfig(**vars(Float8LinearConfig.from_recipe_name(recipe)) | {"emulate": True})
        return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name in names)
    backend = open_backend("emulated", RECIPES[recipe], "cpu")
    for name in names:
        model.set_submodule(name, backend.linear(model.get_submodule(name)))
    return model


def statuses(found):
    return {check: finding.status for check, finding in found.items() if finding.status is not Status.PASS}


@pytest.mark.parametrize("recompute", [None, False, True])
@pytest.mark.parametrize(
    ("library", "recipe"), [("torchao", "tensorwise"), ("torchao", "rowwise"), ("own", "blockwise"), ("own", "delayed")]
)
def test_a_healthy_trainer_passes_and_keeps_every_bit(loop, library, recipe, recompute):
    alone = loop.train(converted(Net(recompute, dropout=0.1), library, recipe), STEPS, micro_batches=2)
    model = converted(Net(recompute, dropout=0.1), library, recipe)
    attachment = loop.ordered(model, recipe, STEPS)
    assert torch.equal(loop.train(model, STEPS, micro_batches=2), alone)
    found = loop.found(attachment)
    assert statuses(found) == {}
    assert found["audit"].value == pytest.approx(4 / 5)
    (record,) = read_records(loop.folder)
    assert (record.steps, record.tokens, record.emulated) == (STEPS, STEPS * 2 * 64, True)
    assert [row["step"] for row in record.metrics] == [1, 11, STEPS]


def test_a_warm_up_must_run_in_bf16_and_the_switch_is_followed(loop):
    model = Net()
    attachment = loop.ordered(model, "tensorwise", STEPS, bf16_steps=2)
    loop.train(model, STEPS, each_step=lambda step: step == 3 and converted(model))
    assert statuses(loop.found(attachment)) == {}

    attachment = loop.ordered(model, "tensorwise", STEPS, bf16_steps=2)
    loop.train(model, STEPS)
    assert "step 1: should run in BF16 but ran in FP8" in loop.found(attachment)["audit"].message


def quantised_once(model):
    for layer in (model.up, model.down):
        cast = quantise(layer.weight, RECIPES["tensorwise"], "weight").dequantise()

        def forward(x, layer=layer, cast=cast):
            stand_in = copy.copy(layer)
            stand_in._parameters = {"weight": cast + (layer.weight - layer.weight.detach()), "bias": layer.bias}
            return type(layer).forward(stand_in, x)

        layer.forward = forward
    return model


def halved_wgrad(model):
    model.down.weight.register_hook(lambda gradient: gradient / 2)
    return model


@pytest.mark.parametrize(
    ("build", "check", "cause"),
    [
        (Net, "audit", "the trainer ignores the FP8 flag"),
        (
            lambda: converted(Net(), names=["up"]),
            "audit",
            "the converter skipped 1 of 2 layers, in part or whole (down)",
        ),
        (
            lambda: converted(Net(), names=["up", "down", "head"]),
            "audit",
            "head fprop, first seen at step 1: should run in BF16",
        ),
        (lambda: converted(Net(), recipe="rowwise"), "audit", "should run tensorwise but is configured for rowwise"),
        (
            lambda: quantised_once(converted(Net())),
            "layers",
            "step 11: multiplies by the weight of step 1: it was quantised only once",
        ),
        (lambda: halved_wgrad(converted(Net())), "gradient_sums", "down.weight gradient, first seen at step 1: is not"),
    ],
)
def test_a_bug_fails_with_its_cause(loop, build, check, cause):
    model = build()
    attachment = loop.ordered(model, "tensorwise", STEPS)
    loop.train(model, STEPS)
    finding = loop.found(attachment)[check]
    assert finding.status is Status.FAIL
    assert cause in finding.message


def test_a_weight_that_the_optimiser_does_not_hold_fails(loop):
    model = converted(Net())
    optimiser = torch.optim.Adam(model.parameters())
    model.up.weight = nn.Parameter(model.up.weight.detach().clone())
    attachment = loop.ordered(model, "tensorwise", STEPS)
    loop.train(model, STEPS, optimiser=optimiser)
    assert (
        "up weight, first seen at step 11: gets gradients but is as it was" in loop.found(attachment)["masters"].message
    )


def test_a_degraded_control_fails(loop):
    model = converted(Net())
    attachment = loop.ordered(model, "tensorwise", STEPS, degrade=True)
    loop.train(model, STEPS)
    assert loop.found(attachment)["layers"].status is Status.FAIL


def test_work_outside_the_layers_lowers_the_share_and_unknown_layers_are_listed(loop):
    class Fp8Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(5, 32, 32) / 32)

        def forward(self, x):
            return torch.einsum("tk,enk->etn", x, self.weight).sum(0)

    model = nn.Sequential(converted(Net()), Fp8Experts())
    attachment = loop.ordered(model, "tensorwise", 2)
    loop.train(model, 2)
    found = loop.found(attachment)
    assert found["audit"].value == pytest.approx(4 / 10)
    assert "a Fp8Experts, which is not a known kind of layer" in found["coverage"].message


def test_a_weight_that_is_computed_stops_no_training(loop):
    model = converted(Net())
    nn.utils.parametrizations.weight_norm(model.head)
    attachment = loop.ordered(model, "tensorwise", 2)
    loop.train(model, 2)
    assert statuses(loop.found(attachment)) == {}


def test_a_loop_that_is_never_seen_cannot_pass(loop):
    model = converted(Net())
    attachment = attach(model)
    loop.train(model, 2, call=model.forward)
    assert statuses(loop.found(attachment)) == {"audit": Status.INCONCLUSIVE}


def test_a_crash_in_a_probe_stops_no_training_and_is_no_pass(loop, monkeypatch):
    monkeypatch.setattr("fp8gate.stages.training.probes.taps.linear_call.compare", lambda *_, **__: 1 / 0)
    model = converted(Net())
    attachment = loop.ordered(model, "tensorwise", 2)
    assert loop.train(model, 2).isfinite().all()
    assert "ZeroDivisionError" in loop.found(attachment)["probes"].message
    assert attachment.report().verdict != "pass"


def test_alone_it_prints_its_findings_and_copies_of_the_model_are_free_of_it(loop, capsys):
    model = converted(Net())
    with attach(model) as attachment:
        loop.train(model, 2)
        loop.train(copy.deepcopy(model), 1)
        with attach(plain := Net()):
            pickle.dumps(plain)
    assert "fp8gate: PASS tensorwise: 2 of 3 linear layers, 80% of the GEMM FLOPs" in capsys.readouterr().err
    assert attachment.report().verdict == "pass"
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_a_model_under_ddp_passes_and_keeps_every_bit(loop):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        alone = loop.train(nn.parallel.DistributedDataParallel(converted(Net())), STEPS)
        model = nn.parallel.DistributedDataParallel(converted(Net()))
        attachment = loop.ordered(model, "tensorwise", STEPS)
        assert torch.equal(loop.train(model, STEPS), alone)
        assert statuses(loop.found(attachment)) == {}
    finally:
        distributed.destroy_process_group()


def test_a_pipeline_stages_chunks_are_one_model(loop):
    chunks = [converted(Net()), converted(Net(), names=["up"])]
    attachment = loop.ordered(chunks, "tensorwise", 2)
    loop.train(nn.Sequential(*chunks), 2)
    assert "skipped 1 of 4 layers, in part or whole (chunk1.down)" in loop.found(attachment)["audit"].message


def compile_whole(model, backend):
    return torch.compile(model, backend=backend, fullgraph=True)


def compile_in_place(model, backend):
    model.compile(backend=backend)
    return model


def compile_layers(model, backend):
    model.up.compile(backend=backend)
    model.down = torch.compile(model.down, backend=backend)
    return model


@pytest.mark.parametrize(
    ("compiled", "backend"),
    [
        (compile_whole, "aot_eager"),
        (compile_in_place, "aot_eager"),
        (compile_layers, "aot_eager"),
        pytest.param(compile_whole, "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_compiled_model_is_checked_as_it_runs_and_keeps_every_bit(loop, compiled, backend):
    torch.compiler.reset()
    alone = loop.train(compiled(converted(Net(dropout=0.1)), backend), STEPS)
    model = compiled(converted(Net(dropout=0.1)), backend)
    attachment = loop.ordered(model, "tensorwise", STEPS)
    assert torch.equal(loop.train(model, STEPS), alone)
    found = loop.found(attachment)
    # Inductor draws other random numbers than eager code, so with dropout only its GEMMs can be checked.
    assert statuses(found) == ({"compiled": Status.WARN} if backend == "inductor" else {})
    assert "compiled" in found
    assert found["audit"].value == pytest.approx(4 / 5)


def test_a_compiler_that_changes_the_output_fails(loop):
    def broken(graph, _):
        return lambda *inputs: [each * 2 for each in graph(*inputs)]

    torch.compiler.reset()
    model = converted(Net())
    attachment = loop.ordered(model, "tensorwise", 2)
    loop.train(torch.compile(model, backend=broken), 2)
    assert "differs from the eager run's" in loop.found(attachment)["compiled"].message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt"}, "takes a torch module"),
        ({"interval": 0}, "at least 1"),
        ({"recipe": "fp4"}, "unknown recipe"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attach(**{"model": Net()} | arguments)


def test_attach_needs_nothing_of_the_flow():
    script = """
import sys
absent = "prefect mlflow hydra omegaconf pydantic scipy matplotlib rich pyarrow psutil filelock"
import torch._dynamo
for name in absent.split():
    assert name not in ("prefect", "mlflow", "hydra") or name not in sys.modules
    sys.modules.setdefault(name, None)
import torch
from fp8gate import attach
model = torch.nn.Sequential(torch.nn.Linear(16, 16))
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
attach(model, recipe="bf16")
model(torch.randn(8, 16)).square().sum().backward()
optimiser.step()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "fp8gate: WARN bf16: 1 layers ran in FP32 at step 1: this is an FP32 baseline" in done.stderr
