"""A flax transformer with delayed FP8 scaling, micro-batches, and data parallelism over every device."""

import argparse
import functools
import sysconfig
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp8gate

FP8_STATE = "_overwrite_with_gradient"
FP8_OPS = {"ocp": nn.Fp8DirectDotGeneralOp, "fnuz": nn.NANOOFp8DotGeneralOp}
LENGTH, HEAD_WIDTH, MICRO_BATCHES, HELD_OUT_WINDOWS = 32, 64, 2, 512


class Block(nn.Module):
    fp8_op: type | None

    @nn.compact
    def __call__(self, x, _):
        width = x.shape[-1]
        dense = functools.partial(nn.Dense, use_bias=False, dtype=jnp.bfloat16, dot_general_cls=self.fp8_op)
        qkv = dense(3 * width, name="qkv")(nn.RMSNorm(dtype=jnp.bfloat16)(x))
        heads = jnp.split(qkv.reshape(*x.shape[:-1], -1, HEAD_WIDTH), 3, axis=-2)
        x += dense(width, name="out")(jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))
        hidden = nn.gelu(dense(4 * width, name="up")(nn.RMSNorm(dtype=jnp.bfloat16)(x)))
        return x + dense(width, name="down")(hidden), None


class Transformer(nn.Module):
    fp8_op: type | None
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(256, self.width, dtype=jnp.bfloat16, name="embedding")(tokens)
        x += self.param("positions", nn.initializers.normal(0.02), (tokens.shape[-1], self.width)).astype(x.dtype)
        stack = nn.scan(
            Block, variable_axes={"params": 0, FP8_STATE: 0}, split_rngs={"params": True}, length=self.layers
        )
        x, _ = stack(self.fp8_op, name="blocks")(x, None)
        return nn.Dense(256, use_bias=False, dtype=jnp.bfloat16, name="head")(nn.RMSNorm(dtype=jnp.bfloat16)(x))


def loss_of(model, variables, windows):
    logits = model.apply(variables, windows[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def train_step(model, optimiser, variables, optimiser_state, micro_batches):
    """flax returns the new FP8 state as its gradient. It is combined by maximum, and never meets the optimiser."""
    gradient = jax.value_and_grad(functools.partial(loss_of, model))
    losses, gradients = jax.lax.map(functools.partial(gradient, variables), micro_batches)
    mean = jax.tree.map(lambda each: each.mean(0), gradients["params"])
    updates, optimiser_state = optimiser.update(mean, optimiser_state, variables["params"])
    new = {"params": optax.apply_updates(variables["params"], updates)}
    if FP8_STATE in variables:
        new[FP8_STATE] = jax.tree.map(lambda each: each.max(0), gradients[FP8_STATE])
    return new, optimiser_state, losses.mean(), optax.tree.norm(mean)


def windows():
    """Of bytes from Python's own library: those to train on, and those held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    tokens = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8).astype(np.int32)
    rows = np.random.default_rng(0).permutation(
        tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    )
    return rows[HELD_OUT_WINDOWS:], rows[:HELD_OUT_WINDOWS]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--precision", choices=["bf16", "delayed"], default="delayed")
    parser.add_argument("--flavour", choices=list(FP8_OPS), default="ocp")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch", type=int, default=8, help="windows in a micro-batch, over all devices")
    args = parser.parse_args()

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    everywhere, by_window = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P(None, "data"))
    model = Transformer(FP8_OPS[args.flavour] if args.precision == "delayed" else None, args.width, layers=2)
    schedule = optax.warmup_cosine_decay_schedule(2e-4, 2e-3, args.steps // 10, args.steps)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    train, held_out = windows()

    @functools.partial(jax.jit, out_shardings=everywhere)
    def initial(key):
        variables = model.init(key, held_out[:1, :-1])
        return variables, optimiser.init(variables["params"])

    variables, optimiser_state = initial(jax.random.key(args.seed))
    step = jax.jit(functools.partial(train_step, model, optimiser), donate_argnums=(0, 1))
    step = fp8gate.attach_jax(step)

    order = np.random.default_rng(args.seed).integers(len(train), size=(args.steps, MICRO_BATCHES, args.batch))
    for number, rows in enumerate(order, start=1):
        batch = jax.device_put(train[rows], by_window)
        variables, optimiser_state, loss, norm = step(variables, optimiser_state, batch)
        print(f"step {number} | loss {float(loss):.6f} | grad_norm {float(norm):.6f}", flush=True)
    evaluate = jax.jit(loss_of, static_argnums=0)
    own = evaluate(model, variables, held_out)
    in_bf16 = evaluate(model.clone(fp8_op=None), {"params": variables["params"]}, held_out)
    print(f"step {args.steps} | val_loss {float(own):.6f} | val_loss_bf16 {float(in_bf16):.6f}")


if __name__ == "__main__":
    main()
