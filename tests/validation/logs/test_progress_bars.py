"""Trainers that print beside or inside a progress bar. Their text is drawn by the real libraries."""

import contextlib
import io
import math
from types import SimpleNamespace

import pytest

tqdm = pytest.importorskip("tqdm").tqdm


def loss_at(step):
    return round(9 - step % 900 / 500 - step % 7 / 100, 2)


def hugging_face(last=60, *, buffered=False, bars=True):
    """Logs every 5 of 60 steps and the first, and evaluates every 20."""
    callbacks = pytest.importorskip("transformers.trainer_callback")
    callback = callbacks.ProgressCallback() if bars else callbacks.PrinterCallback()
    state = SimpleNamespace(is_world_process_zero=True, is_local_process_zero=True, max_steps=60, global_step=0)
    errors = io.StringIO()
    output, event = io.StringIO() if buffered else errors, (None, state, None)
    with contextlib.redirect_stderr(errors), contextlib.redirect_stdout(output):
        list(tqdm(range(4), "Loading checkpoint shards"))
        callback.on_train_begin(*event)
        for step in range(1, last + 1):
            state.global_step = step
            callback.on_step_end(*event)
            if step == 1 or step % 5 == 0:
                callback.on_log(*event, logs={"loss": loss_at(step), "grad_norm": 1.0, "epoch": step / 60})
            if step % 20 == 0:
                for _ in range(8):
                    callback.on_prediction_step(*event, eval_dataloader=range(8))
                callback.on_log(*event, logs={"eval_loss": loss_at(step) + 0.5, "eval_runtime": 1.0, "epoch": 1.0})
                callback.on_evaluate(*event)
        if last == 60:
            callback.on_log(*event, logs={"train_runtime": 9.0, "train_loss": 1.0, "epoch": 1.0})
        callback.on_train_end(*event)
    return errors.getvalue() + output.getvalue() * buffered


def nemo(steps, total, *, dllogger=False):
    text, fields = io.StringIO(), {}
    with tqdm(desc="Epoch 0: ", total=total, initial=steps[0], file=text, mininterval=math.inf) as bar:
        for step in steps:
            bar.n = step + 1
            bar.refresh()
            fields |= {"reduced_train_loss": loss_at(step), "global_step": float(step), "grad_norm": 1.0}
            bar.set_postfix({"v_num": 0, **fields})
            if dllogger:
                text.write(
                    f"DLL 2026-01-02 03:04:05.678 - {step} reduced_train_loss : {loss_at(step) + 1e-4}  lr : 0.1 \n"
                )
            if step % 10 == 9:
                fields["val_loss"] = loss_at(step) + 0.5
                bar.set_postfix({"v_num": 0, **fields})
    return text.getvalue()


LOGGED = [1, *range(5, 61, 5)]


def test_hugging_face_takes_its_steps_from_the_bar(read, points):
    log = read(hugging_face(), ["grad_norm"])
    assert points(log.training()) == {step: loss_at(step) for step in LOGGED}
    assert points(log.held_out()) == pytest.approx({step: loss_at(step) + 0.5 for step in (20, 40, 60)})
    assert (log.notes, log.planned, log.finished, len(log.curve("grad_norm").steps)) == ((), 60, True, len(LOGGED))


@pytest.mark.parametrize("options", [{"buffered": True}, {"bars": False}])
def test_hugging_face_without_a_bar_beside_each_record_is_numbered(read, points, options):
    log = read(hugging_face(**options))
    assert points(log.training()) == {number: loss_at(step) for number, step in enumerate(LOGGED, 1)}
    assert (list(points(log.held_out())), log.axes["loss"], log.finished) == ([5, 9, 13], "record", True)
    assert "numbered" in log.notes[0].message


@pytest.mark.parametrize("buffered", [False, True])
def test_hugging_faces_bar_tells_of_an_early_end(read, buffered):
    assert "stops at 57 of 60" in read(hugging_face(57, buffered=buffered)).notes[0].message


@pytest.mark.parametrize("steps", [range(30), range(990, 1020), range(123_440, 123_470)], ids=str)
def test_nemo_1_is_read_from_its_bar_even_where_tqdm_rounds_the_step(read, points, steps):
    log = read(nemo(steps, steps.stop))
    assert points(log.training()) == {step: loss_at(step) for step in steps}
    assert (log.notes, log.finished) == ((), True)
    assert read(nemo(steps, steps.stop + 5)).planned == log.training().steps[-1] + 5


def test_nemo_1_repeats_its_last_evaluation(read, points):
    expected = {step: loss_at(step) + 0.5 for step in (9, 19, 29)}
    assert points(read(nemo(range(30), 30)).held_out()) == pytest.approx(expected)


def test_nemo_1_prefers_the_full_digits_of_dllogger(read, points):
    log = read(nemo(range(30), 30, dllogger=True))
    assert points(log.training()) == {step: loss_at(step) + 1e-4 for step in range(30)}
