"""MaxText's own trainer, with its jitted step attached. It takes MaxText's arguments."""

from absl import app
from maxtext.trainers.pre_train import train
from maxtext.utils import train_utils

import fp8gate

jit_train_step = train_utils.jit_train_step


def attached(*args, **kwargs):
    return fp8gate.attach_jax(jit_train_step(*args, **kwargs), exclude=["*logits_dense", "*embed*", "*.gate"])


if __name__ == "__main__":
    train_utils.jit_train_step = attached
    app.run(train.main)
