"""What the name of a series or a column says about it. Letter case and punctuation never matter."""

import re
from functools import lru_cache

LOSS_WORDS = frozenset({"loss", "losses", "trl", "tel", "bpb", "nll"})
HELD_OUT_WORDS = frozenset(
    {"val", "valid", "validation", "validate", "eval", "evaluation", "held", "heldout", "holdout", "dev", "test", "tel"}
)
FILLER_WORDS = frozenset(
    {"train", "training", "learning", "iter", "step", "batch", "epoch", "out", "lm", "ce", "value", "nats"}
    | {"avg", "average", "mean", "reduced", "global", "total", "metrics", "scalar"}
    | {"cross", "entropy", "crossentropy"}
)
OTHER_QUANTITY_WORDS = frozenset(
    {"scale", "scaler", "scaling", "ppl", "perplexity", "vs", "max", "min", "best", "std", "time", "weight", "coeff"}
    | {"aux", "z", "zloss", "balancing", "balance", "router", "moe", "mtp", "kl", "target", "grad"}
)
"""With one of these, a name such as `loss scale` or `z_loss` is not the model's loss."""

AXES = {
    "step": (
        *("globalstep", "globalsteps", "optimizerstep", "trainstep", "trainingstep", "currentsteps"),
        *("iteration", "iterations", "iter", "iters", "iternum", "step", "steps", "stepnum", "stepnumber", "it"),
        *("numupdates", "update", "updates"),
    ),
    "samples": ("samples", "consumedsamples", "samplescount"),
    "tokens": ("tokens", "consumedtokens", "tokensseen"),
    "epoch": ("epoch", "epochs", "epochnum"),
}
"""The names of columns that count progress, best first."""
TOTALS = ("maxsteps", "totalsteps", "maxiters", "totaliters", "trainiters")
"""The names of the number of steps that a run is to take."""
_GRADIENT_NORM = re.compile(r"(?:train|training|optim|total|global)*(?:grad|gradient|g)norm")
_AXIS_RANKS = {name: (rank, axis) for rank, (axis, name) in enumerate((a, n) for a in AXES for n in AXES[a])}


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?i:(?<=[a-z])(?=loss))", " ", name)
    return tuple(re.findall(r"[^\W_]+", spaced.casefold()))


def key(name: str) -> str:
    """Equal for `val_loss`, `Val Loss` and `val/loss`."""
    return "".join(words(name))


def mentions_loss(name: str) -> bool:
    return not LOSS_WORDS.isdisjoint(words(name))


def is_loss(name: str) -> bool:
    return mentions_loss(name) and OTHER_QUANTITY_WORDS.isdisjoint(words(name))


def is_held_out(name: str) -> bool:
    return not HELD_OUT_WORDS.isdisjoint(words(name))


def is_plain(name: str) -> bool:
    """Whether it names the whole loss, as `eval/avg_loss` does, and not one data set's, as `eval_code_loss` does."""
    return is_loss(name) and set(words(name)) <= LOSS_WORDS | HELD_OUT_WORDS | FILLER_WORDS


def is_gradient_norm(name: str) -> bool:
    """Of the whole model, and not of one layer."""
    return bool(_GRADIENT_NORM.fullmatch(key(name)))


def axis_rank(name: str) -> tuple[float, str] | None:
    """For a column that counts progress, its rank (lowest is best) and what it counts."""
    *before, bare = re.sub(r"\s*[(\[].*", "", name).split("/")
    if before and key(bare) in TOTALS:
        bare = before[-1]  # As in `global_step/max_steps`.
    rank, axis = _AXIS_RANKS.get(key(bare), (None, ""))
    if rank is None:
        return None
    # W&B's own `_step` counts calls to `log`, so any other count of steps is better.
    return (len(AXES["step"]) - 0.5 if bare.strip() == "_step" else rank), axis
