"""The wrapper: its arguments, its records, and the calls that it must not disturb."""

import subprocess
import sys
from dataclasses import asdict

import jax
import numpy as np
import pytest

import fp8gate
from fp8gate.kernels.recipes import RECIPES
from fp8gate.validation.attestation import Order, read_records, write_order


def ordered(folder, precision, **fields):
    recipe = asdict(RECIPES[precision]) if precision != "bf16" else None
    write_order(folder, Order(precision=precision, recipe=recipe, interval=99, include=["*"], exclude=[], **fields))
    return folder


def test_the_records_of_a_pair_differ_in_precision_only(kit, tmp_path):
    for precision, model in (("bf16", kit.Model(None, None)), ("delayed", kit.Model())):
        kit.expect(kit.judged(model, steps=8, output=ordered(tmp_path / precision, precision, steps=8)), "pass")
    (baseline,), (candidate,) = (read_records(tmp_path / each) for each in ("bf16", "delayed"))
    for key in ("seed", "config", "first_batch", "topology", "hardware", "versions"):
        assert getattr(baseline, key) == getattr(candidate, key)
    assert (candidate.steps, candidate.tokens, candidate.parameters) == (8, 8 * kit.ROWS, 4 * kit.WIDTH**2)
    assert candidate.fp8_flops == candidate.flops == baseline.flops == 5 * 2 * kit.ROWS * 2 * kit.WIDTH**2
    assert candidate.emulated
    assert 0 < candidate.step_seconds < candidate.probe_seconds
    assert 0.01 < candidate.metrics[-1]["layers/down/fprop/error"] < 0.1


@pytest.mark.slow
def test_a_calibrations_control_is_damaged_and_fails(kit, tmp_path):
    model = kit.Model()
    plain, given = jax.jit(kit.step_of(model)), (kit.variables_of(model), kit.batch_of(0))
    with fp8gate.attach_jax(plain, output=ordered(tmp_path, "delayed", steps=1, degrade=True)) as step:
        assert step(*given)[1] != plain(*given)[1]
        kit.expect(step.report(), "fail", "not the nearest")


@pytest.mark.slow
def test_a_program_that_starts_between_probes_is_probed(kit):
    models = {False: kit.Model(), True: kit.Model(between=lambda x: jax.lax.reduce_precision(x, 4, 3))}
    variables = kit.variables_of(models[False])
    plain = jax.jit(lambda variables, x, *, late: kit.step_of(models[late])(variables, x), static_argnames="late")
    with fp8gate.attach_jax(plain) as step:
        for number in range(7):
            assert (step.report().verdict == "pass") == (number > 0)
            variables, _ = step(variables, kit.batch_of(number), late=number == 6)
        kit.expect(step.report(), "inconclusive", "less than BF16")


def test_callbacks_run_once_and_tracing_is_no_step(kit):
    model, seen = kit.Model(None, None), []

    def step(variables, x, number, key=None):
        jax.debug.callback(lambda each: seen.append(int(each)), number)
        return kit.step_of(model)(variables, x)[0]

    variables = kit.variables_of(model)
    with fp8gate.attach_jax(jax.jit(step), recipe="bf16") as attached:
        attached.lower(variables, kit.batch_of(0), 0)
        jax.eval_shape(attached, variables, kit.batch_of(0), 0)
        kit.expect(attached.report(), "inconclusive", "no training step was probed")
        for number in range(5):
            variables = attached(variables, kit.batch_of(number), number, key=jax.random.key(number))
        jax.effects_barrier()
        kit.expect(attached.report(), "pass", "steps 1, 2")
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("step", "words"),
    [(lambda x: float(x.sum()), "cannot be traced"), (lambda x: (x @ x).sum() / 2, "no backward pass")],
)
def test_what_is_no_training_step_still_runs_and_never_passes(kit, step, words):
    with fp8gate.attach_jax(step) as attached:
        assert attached(np.ones((2, 2), np.float32)) == 4
        kit.expect(attached.report(), "inconclusive", words)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="takes the function"):
        fp8gate.attach_jax({})
    with pytest.raises(ValueError, match="interval"):
        fp8gate.attach_jax(abs, interval=0)
    with pytest.raises(ValueError, match="unknown recipe"):
        fp8gate.attach_jax(abs, recipe="fp8")


def test_without_jax_the_error_gives_the_cure():
    script = "import sys; sys.modules['jax'] = None; import fp8gate; fp8gate.attach_jax"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'fp8gate[jax]'" in done.stderr
