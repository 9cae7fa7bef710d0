"""What `attach_jax` costs the flax example's step: python benchmarks/attach_jax_cost.py [WIDTH] [LAYERS] [TOKENS]."""

import functools
import runpy
import statistics
import sys
import time
from pathlib import Path

import jax
import optax

import fp8gate
from fp8gate.stages.training.attach.attachment import INTERVAL
from fp8gate.stages.training.probes.optimiser.weight_watch import STEPS_PER_LOOK

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "flax" / "train.py"))
LENGTH, MICRO_BATCHES, ROUNDS = 512, 2, 3
STEPS = STEPS_PER_LOOK
"""Of a round, so that each holds one look."""
PROBED = 11
"""The last of the early probes. It and the next step are timed, since the next one looks at the state."""


def main(width="2048", layers="4", tokens="16384"):
    model = EXAMPLE["Transformer"](EXAMPLE["FP8_OPS"]["ocp"], int(width), int(layers))
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    batch = jax.random.randint(
        jax.random.key(1), (MICRO_BATCHES, int(tokens) // MICRO_BATCHES // LENGTH, LENGTH + 1), 0, 256
    )
    variables = jax.jit(model.init)(jax.random.key(0), batch[0, :1, :-1])
    state = [variables, optimiser.init(variables["params"])]
    plain = jax.jit(functools.partial(EXAMPLE["train_step"], model, optimiser), donate_argnums=(0, 1))

    def seconds(step, steps):
        """The loop reads each loss, so that no work of the host hides behind the device's."""
        started = time.perf_counter()
        for _ in range(steps):
            *state[:], loss, _ = step(*state, batch)
            float(loss)
        return time.perf_counter() - started

    compiling = seconds(plain, 1)
    with fp8gate.attach_jax(plain, recipe="delayed") as attached:
        first = seconds(attached, 1)
        seconds(attached, PROBED - 2)
        probe = seconds(attached, 2)
        rounds = [(seconds(plain, STEPS), seconds(attached, STEPS)) for _ in range(ROUNDS)]
        assert attached.report().verdict == "pass"
    step = statistics.median(without for without, _ in rounds) / STEPS
    between, extra = statistics.median(one / without - 1 for without, one in rounds), probe / step - 2
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, width {width}, {layers} layers, {tokens} tokens")
    print(f"a step takes {1000 * step:.1f} ms, and {compiling:.0f} s to compile; the first probe takes {first:.0f} s")
    print(f"a later probe costs {extra:.1f} steps, and the other steps {between:+.2%}")
    print(f"in all {between + extra / INTERVAL:+.2%} at an interval of {INTERVAL}")


if __name__ == "__main__":
    main(*sys.argv[1:])
