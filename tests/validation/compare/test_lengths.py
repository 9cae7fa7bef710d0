"""Runs that crashed or were cut short, from their text to the verdict."""

import io
import json
import math
import random
from itertools import count

import pytest

from fp8gate.validation.compare.lone_run import inspect
from fp8gate.validation.compare.runs import compare
from fp8gate.validation.findings import Report
from fp8gate.validation.logs import read_log

STEPS = 600
MEGATRON = " iteration {s}/ 600 | consumed samples: 8 | lm loss: {t:E} | number of skipped iterations: 0 |"
WITH_TOTAL = {
    "console": "step {s}/600 loss {t:.5f}",
    "words": "Step {s} of 600: loss {t:.5f}",
    "megatron": MEGATRON,
    "nemo": "Training epoch 0, iteration {s}/600 | global_step: {s} | reduced_train_loss: {t:.5f}",
    "olmo": "INFO [step={s}/600,epoch=0]\n    train/CrossEntropyLoss={t:.5f}",
    "hugging face": "{{'loss': {t:.5f}, 'epoch': 0.1}}\n 50%|##  | {s}/600 [00:01<00:01]",
    "ms-swift": '{{"loss": {t:.5f}, "epoch": 0.1, "global_step/max_steps": "{s}/600"}}',
    "llama-factory": '{{"current_steps": {s}, "total_steps": 600, "loss": {t:.5f}}}',
}
PLAIN = "step {s} loss {t:.5f}"
CRASHES = [
    'Traceback (most recent call last):\n  File "train.py", line 9\nRuntimeError: CUDA error\nwandb: Synced 5 files\n',
    "Segmentation fault (core dumped)\n",
    "Killed\n",
    "train.sh: line 4:  812 Killed                  python train.py\n",
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***\n",
    "[rank3]: Watchdog caught collective operation timeout\n",
    "step 9999 loss 2.",
]


@pytest.fixture
def run(tmp_path):
    seeds = count()

    def run(last=STEPS, line=PLAIN, ending="", *, first=10, harm=0.0, held_out_until=0, head=""):
        noise, text = random.Random(seed := next(seeds)), io.StringIO()
        for step in range(first, last + 1, 10):
            loss = (2.5 + 4 * math.exp(-step / 100)) * noise.gauss(1 + harm * max(0, step - 500) / 100, 2e-4)
            print(line.format(s=step, t=loss), file=text)
            if step % 50 == 0 and step <= held_out_until:
                print(f"step {step} val_loss {loss:.5f}", file=text)
        (tmp_path / str(seed)).write_text(head + text.getvalue() + ending)
        return read_log(tmp_path / str(seed))

    return run


def verdict(candidates, baselines, **options):
    return Report(compare(candidates, baselines, margin=0.25, **options).findings).verdict


def both(run, *arguments, **options):
    return [[run(*arguments, **options) for _ in range(4)] for _ in range(2)]


@pytest.mark.parametrize("trainer", WITH_TOTAL)
def test_runs_that_all_stop_short_of_their_total_never_pass(run, trainer):
    whole, short = (both(run, last, WITH_TOTAL[trainer]) for last in (STEPS, STEPS - 10))
    assert (verdict(*whole), verdict(*short), verdict(*short, until=590)) == ("pass", "inconclusive", "pass")
    assert [Report(inspect(runs[0][0]).findings).verdict for runs in (whole, short)] == ["pass", "inconclusive"]


@pytest.mark.parametrize("ending", CRASHES)
def test_runs_that_all_crash_never_pass_unless_they_had_taken_every_step(run, ending):
    assert verdict(*both(run, 400, PLAIN, ending)) == "inconclusive"
    assert verdict(*both(run, STEPS, WITH_TOTAL["console"], ending)) == "pass"


def test_a_crash_under_a_table_counts(run):
    assert verdict(*both(run, 400, "{s},{t:.5f}", head="step,loss\n")) == "pass"
    assert verdict(*both(run, 400, "{s},{t:.5f}", "Killed\n", head="step,loss\n")) == "inconclusive"


def test_a_short_run_never_passes_whichever_it_is_and_whatever_it_says(run):
    rng = random.Random(0)
    for _ in range(20):
        sides = both(run)
        sides[rng.randrange(2)][rng.randrange(4)] = run(rng.randrange(100, STEPS, 10), ending="Training complete.\n")
        assert verdict(*sides) == "inconclusive"


@pytest.mark.parametrize("paired", [False, True])
def test_one_short_run_does_not_hide_how_the_others_end(run, paired):
    candidates = [run(harm=0.03) for _ in range(4)]
    assert verdict(candidates, [run(500), run(), run(), run()], paired=paired) == "fail"


def test_a_held_out_loss_that_ends_early_does_not_hide_the_ending(run):
    candidates = [run(harm=0.01, held_out_until=500) for _ in range(4)]
    assert verdict(candidates, [run(held_out_until=500) for _ in range(4)]) == "fail"
    candidates, baselines = both(run, held_out_until=STEPS)
    assert verdict(candidates, [*baselines, run(held_out_until=550)]) == "inconclusive"


def test_steps_may_count_from_zero(run):
    assert verdict(*both(run, STEPS - 1, WITH_TOTAL["console"], first=0)) == "pass"


def test_a_checkpoint_of_an_unfinished_run_is_short(tmp_path):
    history = [{"step": step, "loss": 9 - step / 100} for step in range(10, 510, 10)]
    for total, expected in ((500, "pass"), (505.0, "inconclusive"), ("900", "inconclusive")):
        (tmp_path / "state").write_text(json.dumps({"global_step": 500, "max_steps": total, "log_history": history}))
        assert Report(inspect(read_log(tmp_path / "state")).findings).verdict == expected


@pytest.mark.parametrize(
    ("status", "expected"), [("success", "pass"), ("aborted", "inconclusive"), (None, "inconclusive")]
)
def test_an_mlperf_run_must_stop_with_success(run, status, expected):
    def event(key, **metadata):
        return f":::MLLOG {json.dumps({'key': key, 'value': None, 'metadata': metadata})}\n"

    line = ':::MLLOG {{"key": "train_loss", "value": {t:.5f}, "metadata": {{"samples_count": {s}}}}}'
    ending = event("run_stop", status=status) if status else ""
    assert verdict(*both(run, STEPS, line, ending, head=event("run_start"))) == expected
