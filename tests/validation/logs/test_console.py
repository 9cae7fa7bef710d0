import json
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs.console import reader as console
from fp8gate.validation.logs.log import ENDS_IN_TRACEBACK

MEGATRON = (
    " [2025-04-13 23:41:57] iteration {s:8}/    1000 | consumed samples: {s}0 | elapsed time per iteration (ms): 14.6 |"
    " lm loss: {t:E} | load_balancing_loss: 1.0E+00 | loss scale: 1.0 | grad norm: 0.5 |"
    " number of skipped iterations:   0 | number of nan iterations:   0 |"
)
MEGATRON_HELD_OUT = " validation loss at iteration {s} | lm loss value: {v:E} | lm loss PPL: 7.2E+03 | "
TITAN = "[titan] 2026-05-18 16:04:46,338 - root - INFO - \x1b[31m"
EVENT = ':::MLLOG {{"key": "%s", "value": %s, "metadata": {{"lineno": 7, "samples_count": {s}}}}}'
TRAINERS = {
    "megatron": [MEGATRON, MEGATRON_HELD_OUT],
    "primus": [
        "[20251202 09:12:08][rank-7/8][INFO ] [---trainer.py:2560] :" + line for line in (MEGATRON, MEGATRON_HELD_OUT)
    ],
    "nemo": [
        "Training epoch 0, iteration 7/99 | lr: 2e-05 | global_step: {s} | reduced_train_loss: {t} |"
        " train_step_timing in s: 2.2 | consumed_samples: 8 | val_loss: {v}"
    ],
    "torchtitan": [
        TITAN + "step: {s:2}  \x1b[32mloss: {t:8.5f}  \x1b[38;2;180;60;0mgrad_norm:  0.8  memory: 9.4GiB tps: 7,282",
        TITAN + "step: {s:2}  \x1b[32mloss: -1.0000  memory: 36.90GiB(46.63%)  tps: 4",
        TITAN + "validate step: {s:2}  \x1b[32mloss: {v:7.4f}  memory: 9.4GiB",
    ],
    "maxtext": [
        "I0804 08:20:00.0 1 log.py:210] completed step: {s}, seconds: 0.5, total_weights: 8751, loss: {t:.3f}",
        "Completed eval step 0",
        "eval metrics after step: {s}, loss={v:.3f}, total_weights=75264.0",
    ],
    "llm.c file": ["s:{s} tel:{v}", "s:{s} trl:{t} lr:0.000001 norm:15.37"],
    "llm.c": [
        "step {s:4}/3000 | loss {t:7.6f} (+nanz)| norm 22.14 (+nanz)| 40.2% bf16 MFU | 2096 tok/s",
        "val loss {v}",
    ],
    "nanoGPT": ["step {s}: train loss {t}, val loss {v}", "iter {s}: loss {t}, time 263.56ms, mfu -100.00%"],
    "modded-nanogpt": [
        'print0(f"step:{{step}}/{{steps}} val_loss:{{val_loss:.4f}}")',
        "step:{s}/1530 train_loss:{t} train_time:31613ms step_avg:nanms",
        "step:{s}/1530 val_loss:{v} train_time:0ms step_avg:nanms",
    ],
    "build-nanogpt": ["{s} val {v}", "{s} hella 0.25", "{s} train {t}"],
    "nanochat": ["step {s:05}/00500 (0.00%) | loss: {t} | lrm: 0.03", "Step {s:05} | Validation bpb: {v}"],
    "tag before": ["[train] step {s} loss={t}", "[eval] step {s} loss={v}"],
    "tag after": ["Step {s} | train | loss {t}", "Step {s} | val | loss {v}"],
    "held-out first": ["step {s}: val loss {v}, loss {t}"],
    "dictionaries": ["{{'loss': {t}, 'eval_loss': {v}, 'step': {s}}}"],
    "ms-swift": ["{{'loss': {t}, 'eval_loss': {v}, 'epoch': 0.1, 'global_step/max_steps': '{s}/2000'}}"],
    "primus for mlperf": [
        "step {s} | loss: {t} | lr: 2.00e-04 | samples: 512",
        "[MLPerf] Validation loss at step {s}: {v} (target: 0.586000)",
    ],
    "olmo": [
        "2026-01-02 09:59:26.181 host:0  olmo.train:908  INFO    [step={s}/2000,epoch=0]",
        "    optim/total_grad_norm=231.7",
        "    train/CrossEntropyLoss={t}",
        "    train/ZLoss=0.0012",
        "    train/Perplexity=195,153",
        "INFO [eval_step=8/8]",
        "    eval/c4_en-validation/CrossEntropyLoss={v}",
    ],
    "olmo-core": ["[step={s}/2000,epoch=1,eta=2h]", "    train/CE loss={t}", "    eval/lm/c4/CE loss={v}"],
    "mllog": [EVENT % ("train_loss", "{t}"), EVENT % ("eval_accuracy", "{v}"), "step 3 loss 1.0"],
}
TRAINING = {step: round(11 - step / 150, 3) for step in range(5, 1200, 119)}
HELD_OUT = {step: round(loss + 0.125, 3) for step, loss in TRAINING.items()}


class Padded(float):
    def __str__(self):
        return f"{self:.4f}"


def printed(trainer, prefix=""):
    rows = [{"s": step, "t": Padded(TRAINING[step]), "v": Padded(HELD_OUT[step])} for step in TRAINING]
    return "starting\n" + "".join(f"{prefix}{line.format(**row)}\n" for row in rows for line in TRAINERS[trainer])


@pytest.mark.parametrize("prefix", ["", "[rank0]:", " 0: ", "\x1b[0m[default7]: "])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_trainers(read, points, trainer, prefix):
    log = read(printed(trainer, prefix))
    assert (points(log.training()), points(log.held_out()), log.notes) == (TRAINING, HELD_OUT, ())


@pytest.mark.parametrize("trainer", TRAINERS)
def test_templates_change_nothing(read, points, monkeypatch, trainer):
    rng = np.random.default_rng(0)
    head, *lines = printed(trainer).splitlines(keepends=True)
    digits = "0123456789"
    text = head + "".join(
        str(rng.integers(1, 10)) if each in digits and rng.random() < 0.05 and trainer != "mllog" else each
        for each in "".join(lines * 10)
    )
    fast = read(text)
    monkeypatch.setattr(console, "MOST_TEMPLATES", 0)
    slow = read(text)
    assert str({name: points(each) for name, each in fast.curves.items()}) == str(
        {name: points(each) for name, each in slow.curves.items()}
    )
    assert fast.notes == slow.notes


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_log_cut_anywhere_holds_no_wrong_value(read, points, trainer):
    text = printed(trainer)
    tail = sum(map(len, text.splitlines(keepends=True)[-len(TRAINERS[trainer]) :]))
    for end in range(len(text) - tail, len(text)):
        if text[end - 1] in "0123456789.E+":
            log = read(text[:end])
            assert points(log.training()).items() <= TRAINING.items()
            assert points(log.held_out()).items() <= HELD_OUT.items()


@pytest.mark.parametrize(("last", "kept"), [("3.2", False), ("3.27", False), ("3.277", True), ("3.2773", True)])
def test_without_trailing_zeros_a_number_counts_as_cut_when_two_digits_short(read, last, kept):
    log = read(f"step 1 loss 5.5\nstep 2 loss 4.1234\nstep 3 loss 3.9876\nstep 4 loss {last}")
    assert (4 in log.training().steps, not log.notes) == (kept, kept)


@pytest.mark.parametrize("text", ["nan", "NaN", "-nan", "inf", "Infinity"])
def test_a_real_nan_is_kept(read, text):
    values = read(f"step 1 loss 3.0\nstep 2 loss {text}\nstep 3 loss 2.9\n").training().values
    assert np.isfinite(values).tolist() == [True, False, True]


@pytest.mark.parametrize("space", ["\t", "\u00a0"])
def test_any_space_is_a_space(read, points, space):
    assert points(read(printed("megatron").replace(" ", space)).training()) == TRAINING


def test_a_nan_is_no_part_of_the_next_name(read):
    assert math.isnan(read("step 1 grad_norm 2 loss 3\nstep 2 grad_norm nan loss nan\n").training().values[-1])


def test_a_crash_is_noted_only_at_the_end_and_a_nan_error_blocks(read):
    crash = "[rank3]: Traceback (most recent call last):\n"
    assert read(crash + printed("megatron")).notes == ()
    assert read(printed("megatron") + crash).notes == (ENDS_IN_TRACEBACK,)
    assert read(printed("megatron") + "RuntimeError: Rank 3: found NaN in local forward loss\n").notes[0].blocks


def test_megatron_omits_a_nan_loss_as_it_does_a_skipped_one(read, points):
    lines = [MEGATRON.format(s=step, t=3) + "\n" for step in (1, 2, 3, 4)]
    skipped, nan, gradient = (line.replace(" lm loss: 3.000000E+00 |", "") for line in lines[1:])
    skipped = skipped.replace("skipped iterations:   0", "skipped iterations:   1")
    nan = nan.replace("nan iterations:   0", "nan iterations:   1")
    log = read(lines[0] + skipped + nan + gradient.replace("norm: 0.5", "norm: nan"))
    assert points(log.training()) == pytest.approx({1: 3, 3: math.nan, 4: math.nan}, nan_ok=True)


def test_megatrons_count_of_nan_iterations_blocks_a_pass(read):
    lines = [MEGATRON.format(s=step, t=3) + "\n" for step in (1, 2, 3)]
    (note,) = read("".join(lines[:2]) + lines[2].replace("nan iterations:   0", "nan iterations:   2")).notes
    assert note.blocks
    assert "step 3" in note.message


def test_megatrons_seed_and_closing_evaluations(read, points):
    lines = [MEGATRON_HELD_OUT.format(s=f"9{where}", v=v) for where, v in [("", 3), (" on validation set", 4)]]
    log = read("\n".join(["  seed ........ 42", *lines, MEGATRON_HELD_OUT.format(s="9 on test set", v=5)]))
    assert (points(log.held_out()), log.seed) == ({9: 3}, "42")


def test_nemo_repeats_its_last_evaluation(read, points):
    text = "".join(TRAINERS["nemo"][0].format(s=step, t=5, v=4.5 - step // 4) + "\n" for step in range(8))
    assert points(read(text).held_out()) == {0: 4.5, 4: 3.5}


@pytest.mark.parametrize(
    ("line", "blocks"),
    [
        ("loss 2.5", False),
        ("skipping this batch, loss: nan", True),
        ("step 2 loss: None", False),
        ("step 2.5 loss 2.5", False),
        ("step 2 loss 2.5 " + "x" * 10_000, False),
    ],
    ids=range(5),
)
def test_no_loss_is_left_out_without_a_word(read, points, line, blocks):
    log = read(f"settings: loss 1.0\nstep 1 loss 3.0\n{line}\n{line}\nstep 3 loss 2.0\n")
    assert points(log.training()) == {1: 3, 3: 2}
    assert [("left out line 3 and 1 more" in note.message, note.blocks) for note in log.notes] == [(True, blocks)]


def test_a_checkpoints_name_holds_no_loss(read):
    saved = "saved gpt--val_loss=0.00-step=9-last.ckpt\nsaved step=9-val_loss=0.00.ckpt\n"
    log = read("step 9 loss 3.0\n" + saved)
    assert (list(log.curves), log.notes) == (["loss"], ())


BARS = [
    "{'loss': 2.5, 'grad_norm': nan, 'epoch': 0.1}\n 10%|# | 10/100 [00:01<00:09]\n" * 3,
    "Epoch 0: 5%|# | 1/20 [00:22, reduced_train_loss=12.30, global_step=1e+3]"
    "DLL 2026-01-02 10:20:32.7 - 0 loss : 1.5 \n",
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    st.sampled_from([*BARS, *(printed(trainer)[:600] for trainer in TRAINERS)]),
    st.integers(0, 200),
    st.text("{}[]',=:/\n-+.e019 ", max_size=6),
)
def test_damage_is_read_or_refused_but_never_crashes(read, text, place, damage):
    try:
        log = read(text[:place] + damage + text[place + 2 :])
    except CannotJudge:
        return
    assert all((curve.steps[1:] > curve.steps[:-1]).all() for curve in log.revealed().curves.values())


def test_any_number_can_be_asked_for(read):
    assert set(read(printed("megatron"), ["grad_norm"]).curve("grad_norm").values) == {0.5}


def test_a_printed_config_may_come_first(read, points):
    assert points(read(json.dumps({"lr": 1}, indent=1) + "\n" + printed("torchtitan")).training()) == TRAINING


def test_a_true_accuracy_is_no_loss(read):
    log = read("".join((EVENT % ("eval_accuracy", step / 10)).format(s=step) + "\n" for step in range(1, 8)))
    assert log.held_out() is None
    assert len(log.curve("eval_accuracy").steps) == 7
