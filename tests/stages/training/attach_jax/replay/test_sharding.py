"""Several devices, under each of JAX's ways to use them."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import fp8gate
from fp8gate.stages.training.attach_jax.replay import samples

pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _sample_only_some_rows(monkeypatch):
    monkeypatch.setattr(samples, "MOST_ROWS", 12)
    monkeypatch.setattr(samples, "CAST_ELEMENTS", 128)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, slow(AxisType.Explicit)])
def test_sharded_and_donated_arrays_end_on_the_same_bits(kit, axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    explicit = axis_type is AxisType.Explicit
    model = kit.Model(kit.FNUZ, kit.FNUZ) if explicit else kit.Model()
    plain = jax.jit(kit.step_of(model), donate_argnums=0)

    def placed(array):
        return jax.device_put(
            array, jax.NamedSharding(mesh, jax.P("data") if array.ndim > 1 and not explicit else jax.P())
        )

    def trained(step):
        variables = jax.tree.map(placed, kit.variables_of(model))
        with jax.set_mesh(mesh):
            for number in range(3):
                given, batch = variables, jax.device_put(kit.batch_of(number), jax.P("data"))
                variables, _ = step(given, batch)
                assert all(each.is_deleted() for each in jax.tree.leaves(given))
        return [np.asarray(each).tobytes() for each in jax.tree.leaves(variables)]

    with fp8gate.attach_jax(plain) as attached:
        assert trained(attached) == trained(plain)
        kit.expect(attached.report(), "pass", "2 of 2")


def data_parallel(kit, model, combine):
    def step(variables, x):
        loss, gradients = jax.value_and_grad(functools.partial(kit.loss_of, model))(variables, x)
        gradients = {
            "params": jax.lax.pmean(gradients["params"], "data"),
            kit.STATE: combine(gradients[kit.STATE], "data"),
        }
        return kit.updated(variables, gradients), jax.lax.pmean(loss, "data")

    return step


@pytest.mark.parametrize(
    ("combine", "verdict", "words"), [(jax.lax.pmax, "pass", "2 of 2"), slow(jax.lax.pmean, "fail", "averaged")]
)
def test_shard_map(kit, combine, verdict, words):
    model, mesh = kit.Model(), jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P(), "check_vma": False}
    step = jax.jit(jax.shard_map(data_parallel(kit, model, combine), mesh=mesh, **specs))
    kit.expect(kit.train(step, kit.variables_of(model)), verdict, words)


@pytest.mark.slow
def test_pmap(kit):
    model = kit.Model()
    variables = jax.tree.map(lambda each: np.stack([each] * 2), kit.variables_of(model))
    step = jax.pmap(data_parallel(kit, model, jax.lax.pmax), "data")
    kit.expect(kit.train(step, variables, leading=(2,), recipe="delayed"), "pass", "2 of 2")
