"""A two-layer Linen model, one written by hand, and their trainers, each with a place to plant every kind of bug."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 2)

import flax.linen as nn  # noqa: E402
import jax.numpy as jnp  # noqa: E402

import fp8gate  # noqa: E402

STATE = "_overwrite_with_gradient"
WIDTH, ROWS = 16, 32
OCP = functools.partial(nn.Fp8DirectDotGeneralOp, amax_history_length=8)
FNUZ = functools.partial(nn.NANOOFp8DotGeneralOp, amax_history_length=8)


class Model(nn.Module):
    up: object = OCP
    down: object = OCP
    dtype: object = jnp.bfloat16
    between: object = nn.relu

    @nn.compact
    def __call__(self, x):
        dense = functools.partial(nn.Dense, use_bias=False, dtype=self.dtype)
        return dense(WIDTH, dot_general_cls=self.down, name="down")(
            self.between(dense(2 * WIDTH, dot_general_cls=self.up, name="up")(x))
        )


def variables_of(model):
    """Drawn with NumPy, which saves compiling the initialisers."""
    random = np.random.default_rng(0)

    def drawn(path, like):
        name = jax.tree_util.keystr(path)
        fixed = 0 if "amax_history" in name else 1 if "scale" in name else None
        values = random.normal(0, 0.25, like.shape) if fixed is None else np.full(like.shape, fixed)
        return jax.device_put(values.astype(like.dtype))

    return jax.tree.map_with_path(drawn, jax.eval_shape(model.init, jax.random.key(0), batch_of(0)))


def batch_of(step, *leading):
    return np.random.default_rng(step).normal(size=(*leading, ROWS, WIDTH)).astype(np.float32)


def loss_of(model, variables, x):
    return jnp.square(model.apply(variables, x).astype(jnp.float32) - jnp.flip(x, -1)).mean()


def updated(variables, gradients, state=lambda old, new: new):
    new = {"params": jax.tree.map(lambda w, g: w - 0.1 * g, variables["params"], gradients["params"])}
    return new | ({STATE: state(variables[STATE], gradients[STATE])} if STATE in variables else {})


def step_of(model, state=lambda old, new: new, combine=None):
    """With `combine`, the batch has a first axis of micro-batches, over which that combines the FP8 states."""

    def step(variables, x):
        gradient = functools.partial(jax.value_and_grad(functools.partial(loss_of, model)), variables)
        if combine is None:
            loss, gradients = gradient(x)
        else:
            loss, stacked = jax.lax.map(gradient, x)
            gradients = jax.tree.map(lambda each: each.mean(0), stacked) | {
                STATE: jax.tree.map(combine, stacked[STATE])
            }
        return updated(variables, gradients, state), loss

    return step


def train(step, variables, *, steps=3, leading=(), **options):
    """The report of a loop around `step(variables, batch)`."""
    with fp8gate.attach_jax(step, **options) as attached:
        for number in range(steps):
            variables, _ = attached(variables, batch_of(number, *leading))
        return attached.report()


def judged(model, *, state=lambda old, new: new, combine=None, **options):
    step = jax.jit(step_of(model, state, combine))
    return train(step, variables_of(model), leading=(3,) if combine else (), **options)


def cast(x, dtype, largest=None):
    """Codes and their descale."""
    descale = jnp.abs(x).max() / (largest or float(jnp.finfo(dtype).max))
    return (x / descale).astype(dtype), descale


def product(a, b):
    return jnp.matmul(a[0], b[0], preferred_element_type=jnp.float32) * (a[1] * b[1])


def turned(a):
    return a[0].T, a[1]


def linear(dgrad=None, wgrad=None, largest=None):
    """Tensorwise FP8 by hand. A planted backward GEMM gets the tensors `x`, `y`, `g` and the casts `a`, `b`, `c`."""

    def forward(x, weight):
        a, b = cast(x, jnp.float8_e4m3fn, largest), cast(weight, jnp.float8_e4m3fn)
        y = product(a, b)
        return y, {"x": x, "y": y, "a": a, "b": b}

    def backward(saved, g):
        t = SimpleNamespace(**saved, g=g, c=cast(g, jnp.float8_e5m2))
        return dgrad(t) if dgrad else product(t.c, turned(t.b)), wgrad(t) if wgrad else product(turned(t.a), t.c)

    layer = jax.custom_vjp(lambda x, weight: forward(x, weight)[0])
    layer.defvjp(forward, backward)
    return layer


def square_weights():
    return {name: {"kernel": jnp.asarray(batch_of(seed)[:WIDTH] / 4)} for seed, name in enumerate(("up", "down"), 90)}


def descent(loss):
    def step(params, x):
        value, gradients = jax.value_and_grad(loss)(params, x)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradients), value

    return step


def loss_by_hand(down):
    def loss(params, x):
        hidden = jnp.tanh(linear()(x, params["up"]["kernel"]))
        return jnp.square(down(hidden, params["down"]["kernel"]) - x).mean()

    return loss


def told(report):
    return "\n".join(f"{each.status} {each.check}: {each.message}" for each in report.findings)


def expect(report, verdict, *words):
    """The words must all stand in the findings that have the verdict's status."""
    assert report.verdict == verdict, told(report)
    messages = " ".join(each.message for each in report.findings if verdict == "pass" or each.status == verdict)
    assert [each for each in words if each not in messages] == [], told(report)
    assert "crashed" not in told(report)


@pytest.fixture(scope="session")
def kit():
    return SimpleNamespace(**globals())


@pytest.fixture(autouse=True)
def _outside_any_flow(monkeypatch):
    monkeypatch.delenv("FP8GATE_OUTPUT", raising=False)
