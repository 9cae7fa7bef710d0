"""Healthy trainers, however they are written, pass."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import fp8gate

E4M3 = jnp.float8_e4m3fn
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("rule", "recipe"),
    [
        ({}, "rowwise"),
        slow({"bwd_qtype": jnp.float8_e5m2}, None),
        slow({"disable_channelwise_axes": True, "bwd_qtype": jnp.float8_e5m2}, "tensorwise"),
        slow(
            {"tile_size": 8, "additional_qt_config": {"dlhs_residual_qtype": E4M3, "drhs_residual_qtype": E4M3}}, None
        ),
    ],
)
def test_qwix(kit, rule, recipe):
    qwix = pytest.importorskip("qwix")
    provider = qwix.QtProvider([qwix.QtRule(**{"weight_qtype": E4M3, "act_qtype": E4M3, "bwd_qtype": E4M3} | rule)])
    model = qwix.quantize_model(kit.Model(None, None, between=lambda x: x), provider)
    kit.expect(kit.judged(model, recipe=recipe), "pass", "2 of 2 linear layers, 100%")


class Layer(nn.Module):
    op: object

    @nn.compact
    def __call__(self, x, _=None):
        return nn.tanh(nn.Dense(x.shape[-1], dtype=jnp.bfloat16, dot_general_cls=self.op, name="dense")(x)), None


class Stack(nn.Module):
    op: object
    lift: str

    @nn.compact
    def __call__(self, x):
        x = x.astype(jnp.bfloat16)
        stacked = {"variable_axes": {"params": 0, "_overwrite_with_gradient": 0}, "split_rngs": {"params": True}}
        if self.lift == "vmap":
            return nn.vmap(Layer, **stacked)(self.op, name="layers")(jnp.stack([x, 3 * x]))[0].sum(0)
        layer = nn.remat(Layer) if self.lift == "remat" else Layer
        return nn.scan(layer, length=2, **stacked)(self.op, name="layers")(x, None)[0]


@pytest.mark.parametrize(
    ("op", "lift"),
    [("OCP", "remat"), ("FNUZ", "scan"), slow("OCP", "scan"), slow("FNUZ", "remat"), slow("OCP", "vmap")],
)
def test_stacked_layers(kit, op, lift):
    kit.expect(kit.judged(Stack(getattr(kit, op), lift)), "pass", "1 of 1 linear layers, 100%")


@pytest.mark.slow
def test_one_frozen_layer_of_a_stack_is_named(kit):
    def state(old, new):
        return jax.tree.map(lambda before, after: after.at[1].set(before[1]), old, new)

    kit.expect(kit.judged(Stack(kit.OCP, "scan"), state=state), "fail", "layers.dense input", "entry 1 of its stack")


class Fp8State(nnx.Variable):
    pass


class NnxLinear(nnx.Module):
    def __init__(self, kernel):
        self.kernel = nnx.Param(kernel)
        for name in ("lhs", "rhs", "grad"):
            setattr(self, f"{name}_scale", Fp8State(jnp.ones(1)))
            setattr(self, f"{name}_amax_history", Fp8State(jnp.zeros(8)))

    def __call__(self, x):
        state = {name: each[...] for name, each in vars(self).items() if isinstance(each, Fp8State)}
        kernel, types = self.kernel[...].astype(x.dtype), {"preferred_element_type": x.dtype}
        return nn.fp8_ops.fp8_scaled_dot_general(x, kernel, (((1,), (0,)), ((), ())), **types, **state)


@pytest.mark.parametrize(("copies", "verdict"), [(True, "pass"), slow(False, "fail")])
def test_nnx_objects_that_are_updated_in_place(kit, copies, verdict):
    model = nnx.Sequential(*(NnxLinear(jnp.asarray(kit.batch_of(seed)[:16] / 4)) for seed in (7, 8)))
    optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimiser, x):
        def loss(model):
            return jnp.square(model(x.astype(jnp.bfloat16)).astype(jnp.float32) - x).mean()

        gradients = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.Any(nnx.Param, Fp8State)))(model)
        weights, state = nnx.split_state(gradients, nnx.Param, Fp8State)
        optimiser.update(model, weights)
        if copies:
            nnx.update(model, state)

    with fp8gate.attach_jax(step, recipe="delayed") as attached:
        for number in range(3):
            attached(model, optimiser, kit.batch_of(number))
        kit.expect(attached.report(), verdict, "layers.0")
    assert optimiser.step[...] == 3


@pytest.mark.slow
def test_a_straight_through_cast_over_bare_arrays(kit):
    def rounded(x, dtype):
        amax, largest = jnp.abs(x).max(), float(jnp.finfo(dtype).max)
        return (x * largest / amax).astype(dtype).astype(x.dtype) * amax / largest

    @jax.custom_vjp
    def rounds_gradient(y):
        return y

    rounds_gradient.defvjp(lambda y: (y, None), lambda _, g: (rounded(g, jnp.float8_e5m2),))

    def step(weight, x):
        def loss(weight):
            a, b = (each + jax.lax.stop_gradient(rounded(each, E4M3) - each) for each in (x, weight))
            return jnp.square(rounds_gradient(a @ b) - x).mean()

        return weight - 0.1 * jax.grad(loss)(weight), None

    kit.expect(kit.train(step, jnp.asarray(kit.batch_of(9)[:16]), recipe="tensorwise"), "pass", "1 of 1")


@pytest.mark.slow
def test_fp8_in_a_branch_passes_only_once_a_probe_has_seen_it_run(kit):
    variables, in_fp8, in_bf16 = (
        kit.variables_of(kit.Model()),
        kit.step_of(kit.Model()),
        kit.step_of(kit.Model(None, None)),
    )

    def warm_up(variables, x):
        return variables | in_bf16({"params": variables["params"]}, x)[0]

    def step(variables, x, number):
        return jax.lax.cond(number < 3, warm_up, lambda *given: in_fp8(*given)[0], variables, x)

    with fp8gate.attach_jax(jax.jit(step)) as attached:
        for number in range(5):
            variables = attached(variables, kit.batch_of(number), number)
            kit.expect(attached.report(), "inconclusive" if number < 3 else "pass")


class Twice(nn.Module):
    op: object

    @nn.compact
    def __call__(self, x):
        layer = Layer(self.op, name="shared")
        return layer(layer(x)[0])[0]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "verdict"), [(nn.fp8_ops.fp32_max_grad, "pass"), (jnp.float32, "fail")])
def test_a_layer_that_is_used_twice_needs_flaxs_type_that_adds_by_maximum(kit, dtype, verdict):
    model = Twice(kit.OCP)

    def step(variables, x):
        def as_type(state, dtype):
            return jax.tree.map(lambda each: jax.lax.convert_element_type(each, dtype), state)

        def loss(variables):
            return kit.loss_of(model, variables | {kit.STATE: as_type(variables[kit.STATE], dtype)}, x)

        return kit.updated(variables, jax.grad(loss)(variables)), None

    kit.expect(kit.train(jax.jit(step), kit.variables_of(model)), verdict, "shared.dense")
