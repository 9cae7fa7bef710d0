"""Runs that died behind a finite loss, and healthy ones that look like them."""

import json
import math

import pytest

from fp8gate.validation.compare.lone_run import inspect
from fp8gate.validation.compare.runs import compare
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

NAN = math.nan
HEALTHY = [(3 - step / 20, 1.0) for step in range(20)]
NOISY = [(loss + 0.06 * (-1) ** step, norm) for step, (loss, norm) in enumerate(HEALTHY)]
MEGATRON = (
    " iteration {:4}/ 20 | consumed samples: 8 | lm loss: {:E} | grad norm: {:.3f} |"
    " number of skipped iterations:   {} | number of nan iterations:   {} |\n"
)


def records(rows):
    return [{"step": step, "loss": loss, "grad_norm": norm} for step, (loss, norm) in enumerate(rows, 1)]


def lines(template, head=""):
    return lambda rows: head + "".join(template.format(**record) + "\n" for record in records(rows))


FORMATS = {
    "trainer state": lambda rows: json.dumps({"log_history": records(rows)}),
    "json lines": lambda rows: "".join(json.dumps(record) + "\n" for record in records(rows)),
    "csv": lines("{step},{loss},{grad_norm}", "step,train/loss,train/grad_norm\n"),
    "console": lines("step: {step} loss: {loss:.4f} grad_norm: {grad_norm:.2f}"),
    "hugging face": lines("{{'loss': '{loss:.4g}', 'grad_norm': '{grad_norm:.4g}', 'epoch': '0.1'}}"),
    "olmo": lines("[step={step}/?]\n    optim/total_grad_norm={grad_norm}\n    train/CrossEntropyLoss={loss}"),
}
RUNS = {
    "zero beside a NaN norm": ([*HEALTHY, (0.0, NAN)], "fail"),
    "the same in the middle": ([*HEALTHY[:9], (0.0, NAN), *HEALTHY[9:]], "fail"),
    "zero for good, with a stale norm": (HEALTHY + [(0.0, 1.41)] * 3, "fail"),
    "zero from the start": ([(0.0, 0.0)] * 9, "fail"),
    "no gradient any more": (HEALTHY + [(2.0, NAN)] * 3, "fail"),
    "a stale value for good": (NOISY + [NOISY[-1]] * 10, "fail"),
    "a few batches without a gradient": ([*HEALTHY, *[(2.0, 0.0)] * 3], "pass"),
    "no norm computed": ([(loss, 0.0) for loss, _ in NOISY], "pass"),
    "settled and rounded": (
        [(round(2 + 0.7**step + 0.004 * (-1) ** step, 2), 1.0) for step in range(40)],
        "pass",
    ),
    "FP16 finding its scale": ([(3.0, NAN)] * 4 + HEALTHY + [(2.0, math.inf)], "pass"),
    "learned by heart": ([(round(0.5**step, 4), 1.0) for step in range(25)], "pass"),
}


def verdict(log):
    return Report(inspect(log).findings).verdict


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("run", RUNS)
def test_verdicts(read, format, run):
    rows, expected = RUNS[run]
    log = read(FORMATS[format](rows))
    assert verdict(log) == expected
    assert any(note.blocks for note in log.notes) == (expected == "fail")
    assert inspect(log).curve.values.tolist() == pytest.approx([loss for loss, _ in rows])


def test_a_dead_candidate_fails_and_a_dead_baseline_is_refused(read):
    healthy, dead = (read(FORMATS["csv"](rows)) for rows in (HEALTHY, HEALTHY[:15] + [(0.0, 1.0)] * 5))
    assert Report(compare([dead], [healthy], margin=1).findings).verdict == "fail"
    with pytest.raises(CannotJudge, match="baseline is broken"):
        compare([healthy], [dead], margin=1)


def test_one_sudden_zero_is_a_doubt_and_no_failure(read):
    log = read(FORMATS["csv"]([*HEALTHY[:9], (0.0, 0.0), *HEALTHY[9:]]))
    assert verdict(log) != "fail"
    assert log.notes[0].blocks


def test_a_loss_that_drops_to_next_to_nothing_is_dead_too(read):
    assert verdict(read(FORMATS["csv"](HEALTHY + [(1e-12 / step, 1.0) for step in range(1, 5)]))) == "fail"


@pytest.mark.parametrize("format", ["trainer state", "json lines", "csv"])
def test_a_run_whose_gradients_all_underflow_is_dead(read, format):
    assert verdict(read(FORMATS[format](HEALTHY + [(2.0 + step % 3 / 50, 0.0) for step in range(10)]))) == "fail"


def test_a_part_of_the_loss_may_be_zero(read):
    assert read(lines("{step},{loss},0.0", "step,loss,distill_loss\n")(HEALTHY)).notes == ()


def test_a_trainer_that_stops_on_a_nan_is_dead(read):
    text, error = FORMATS["console"](HEALTHY), "RuntimeError: Rank 3: found NaN in local forward loss\n"
    assert (verdict(read(text + error)), verdict(read(error + text))) == ("fail", "pass")


@pytest.mark.parametrize(
    ("skipped", "nans", "expected"),
    [([12], 0, "pass"), ([12], 1, "fail"), ([1, 2, 3], 0, "pass"), ([18, 19, 20], 0, "fail")],
)
def test_megatron_prints_zero_for_a_skipped_step(read, points, skipped, nans, expected):
    rows = {step: (0, NAN, 1, nans) if step in skipped else (*HEALTHY[step - 1], 0, 0) for step in range(1, 21)}
    log = read("".join(MEGATRON.format(step, *row) for step, row in rows.items()))
    finite = {step: loss for step, loss in points(log.training()).items() if math.isfinite(loss)}
    assert finite == pytest.approx({step: row[0] for step, row in rows.items() if step not in skipped})
    assert verdict(log) == expected
    assert nans or str(skipped[0]) in log.notes[0].message


@pytest.mark.parametrize(("format", "blank"), [("json lines", None), ("csv", "")])
@pytest.mark.parametrize(("count", "expected"), [(1, "pass"), (5, "inconclusive")])
def test_a_loss_that_is_blank_to_the_end_does_not_pass(read, format, blank, count, expected):
    assert verdict(read(FORMATS[format](HEALTHY + [(blank, 1.0)] * count))) == expected


@pytest.mark.parametrize(("last", "expected"), [(1.9, "pass"), (0.001, "inconclusive")])
def test_a_loss_that_collapses_is_no_parity(read, last, expected):
    def side(ending):
        losses = [loss + ending for loss, _ in HEALTHY] + [ending] * 9
        return [read(FORMATS["csv"]([(loss * (1 + (1 + seed) / 7e3), 1.0) for loss in losses])) for seed in range(3)]

    assert Report(compare(side(last), side(2.0), margin=1).findings).verdict == expected
