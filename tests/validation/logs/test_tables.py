import gzip
import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import read_log, read_runs

LOSS = {100 * step: 12.125 - step / 4 for step in range(1, 13)}
RECORDS = [{"step": step, "val_loss": loss, "lr": 0.5} for step, loss in LOSS.items()]
CSV = "step,val_loss,lr\n" + "".join(f"{step},{loss},0.5\n" for step, loss in LOSS.items())
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


def rows(template, head=""):
    return head + "".join(template.format(s=step, v=loss) + "\n" for step, loss in LOSS.items())


SAVED = {
    "clean": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank rows": lambda text: text.replace("\n", "\n\n  \n"),
    "capitals": str.upper,
    "no last newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
    "fenced": lambda text: f"```\n{text}```\n",
}
TABLES = {
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", "   "),
    "title": "Loss by step, run 7\nExported,2026-01-02\n\n" + CSV,
    "excel hint": "sep=;\n" + CSV.replace(",", ";"),
    "units": CSV.replace("lr\n", "lr\n#,nats,\n(count),nats,\n"),
    "words": CSV.replace("step,val_loss", "Global Step, Validation Loss (nats) "),
    "quoted": rows('"{s:,}","{v}"', '"step","val_loss"\n'),
    "float steps": rows("{s}.0,{v:e}", "step,val_loss\n"),
    "pandas index": rows("0,{s},{v}", ",step,val_loss\n"),
    "markdown": rows("| {s} | {v} |", "| step | val_loss |\n|---|---|\n"),
    "commented header": rows("{s} {v}", "# step val_loss\n"),
    "header again": CSV.replace("\n500,", "\nstep,val_loss,lr\n500,"),
    "reversed": "\n".join(["step,val_loss,lr", *CSV.splitlines()[:0:-1], ""]),
    "split column": rows("{s},train,1\n{s},val,{v}", "step,split,loss\n"),
    "lightning": rows("0,{s},1.5,,\n,{s},,,0.1\n0,{s},,{v},", "epoch,step,train_loss,val_loss,lr\n"),
    "mlflow": rows("a1,lr,1,{s},17\na1,eval/loss,{v},{s},17", "run_id,key,value,step,timestamp\n"),
    "wandb history": rows("3,{s},{v}", "_step,trainer/global_step,eval/loss\n"),
    "wandb chart": rows(
        "{s},1,{v},0,99", "train/global_step,a - _step,a - val/loss,a - val/loss__MIN,a - val/loss__MAX\n"
    ),
    "nested": rows('{{"step": {s}, "eval": {{"loss": {v}}}}}'),
    "steps of a total": rows("{s}/1200,{v}", "step,val_loss\n"),
    "ms-swift": rows('{{"eval_loss": {v}, "epoch": 0.1, "global_step/max_steps": "{s}/1200"}}'),
    "json steps of a total": rows('{{"step": "{s}/1200", "val_loss": {v}}}'),
    "cells of several lines": rows('{s},{v},"a note\n# of three\nlines"', "step,val_loss,note\n"),
    "names that start with #": rows("7,{s},{v}", "job,step,val_loss\n").replace("7,500", "#N/A,500"),
    "array": json.dumps(RECORDS),
    "columns": json.dumps({"step": list(LOSS), "val_loss": list(LOSS.values())}),
    "trainer state": json.dumps({"log_history": [*RECORDS, {"step": 1200, "train_loss": 9}]}, indent=2),
}


@pytest.mark.parametrize("text", [CSV, JSONL], ids=["csv", "jsonl"])
@pytest.mark.parametrize("way", SAVED)
def test_however_it_is_saved(read, points, text, way):
    log = read(SAVED[way](text))
    assert (points(log.held_out()), log.notes) == (LOSS, ())


@pytest.mark.parametrize("table", TABLES)
def test_however_it_is_laid_out(read, points, table):
    log = read(TABLES[table])
    assert (points(log.held_out()), log.notes) == (LOSS, ())


@pytest.mark.parametrize(
    "text",
    [
        rows("{s} {v}"),
        rows("{s},{v}", "My run\n"),
        rows("{s};{v}").replace(".", ","),
        rows("1.7e9,{s},{v}", "Wall time,Step,Value\n"),
        json.dumps([[1.7e9, step, loss] for step, loss in LOSS.items()]),
    ],
)
def test_an_unnamed_value_is_the_training_loss(read, points, text):
    assert points(read(text).training()) == LOSS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("step,val_loss\n", "at least one row"),
        (CSV.replace(".", ","), "line 2 has 5 fields"),
        (CSV.replace("11.375", "#DIV/0!"), "line 4: 'val_loss' is '#DIV/0!'"),
        (CSV.replace("300,", "2.5,"), "line 4: the step '2.5'"),
        (CSV.replace(",", ";").replace("1000", "1.000"), "thousands mark"),
        (CSV.replace(",", ";").replace("11.375", "11,375"), "other decimal mark"),
        (CSV.replace("lr", "val_loss"), "two columns"),
        (CSV.replace("val_loss", "reward"), "'reward', 'lr' with --metric"),
        (CSV + "step,lr,val_loss\n1300,0.5,2\n", "other columns"),
        (CSV.replace("11.375,0.5", '11.375,"0.5'), "line 4 opens a quote"),
        (CSV + "mean,10.5,0.5\n", "the step 'mean'"),
        (JSONL.replace('"step": 300', '"step": 3{'), "line 3 is not valid JSON"),
        (JSONL.replace('"step": 300, ', ""), "line 3: there is no step"),
        (JSONL.replace("11.375", "true"), "not a number"),
        (json.dumps(RECORDS)[:-9], "cut short"),
        ('{"a":' * 100_000, "nested deeper"),
        (JSONL + '{"a":' * 40 + "1" + "}" * 40, "nested deeper"),
        (b"PK\x03\x04\x14\0\0\0", "neither text"),
        (gzip.compress(CSV.encode())[:-20], "gzip"),
    ],
    ids=lambda each: repr(each)[-24:],
)
def test_a_refusal_names_the_cause(read, text, cause):
    with pytest.raises(CannotJudge, match=cause):
        read(text).held_out()


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        JSONL,
        rows("{s},{v}", "step,val_loss\n"),
        rows("{v},{s}", "val_loss,step\n"),
        rows("{s},{v},bf16", "step,val_loss,run\n"),
    ],
    ids=["csv", "jsonl", "loss last", "step last", "run last"],
)
def test_a_file_cut_anywhere_holds_no_wrong_value(read, points, text):
    for end in range(len(text) - len(text.splitlines()[-1]), len(text)):
        found = points(read(text[:end]).held_out())
        assert found.items() <= LOSS.items()
        assert len(found) >= len(LOSS) - 1


@pytest.mark.parametrize("text", [CSV.replace("9.125", ""), JSONL.replace("9.125", "null"), CSV.replace("11.125", "")])
def test_a_blank_in_a_full_column_may_be_a_nan(read, text):
    (note,) = read(text).notes
    assert note.blocks


@pytest.mark.parametrize("filler", ["", "NaN"])
def test_filler_between_evaluations_is_no_nan(read, points, filler):
    text = "step,loss,val_loss\n" + "".join(f"{s},3,{filler if s % 100 else 2}\n" for s in range(1, 3050))
    log = read(text)
    assert points(log.held_out()) == dict.fromkeys(range(100, 3001, 100), 2)
    assert not any(note.blocks for note in log.notes)
    for step in (500, 3000):
        assert math.isnan(points(read(text.replace(f"\n{step},3,2\n", f"\n{step},3,NaN\n")).held_out())[step])


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        (CSV + "#1300,nan,0.5\n", True),
        (CSV + "#1300,2.5,0.5\n", False),
        (CSV + "restarted\n", False),
        (JSONL + "[1300, NaN]\n", True),
    ],
    ids=range(4),
)
def test_no_row_is_left_out_without_a_word(read, points, text, blocks):
    log = read(text)
    assert points(log.held_out()) == LOSS
    assert [("left out line 1" in note.message, note.blocks) for note in log.notes] == [(True, blocks)]


def test_a_nan_in_a_first_row_of_several_lines_is_kept(read):
    assert math.isnan(read('step,loss,note\n1,nan,"one\ntwo"\n2,3.5,x\n3,3.4,x\n').training().values[0])


def test_golden_padding_is_dropped_but_a_real_nan_is_kept(read, points):
    def golden(last):
        return read(json.dumps({"lm loss": {"start_step": 0, "step_interval": 5, "values": [3, 2, last]}}))

    assert points(golden("nan").training()) == {0: 3, 5: 2}
    assert golden("nan").notes[0].blocks
    assert math.isnan(points(golden(math.nan).training())[10])


def test_runs_in_one_file(tmp_path):
    path = tmp_path / "runs#1.csv"
    path.write_text(rows("bf16,1,{s},3\nfp8,1,{s},4\nfp8,2,{s},5", "run,seed,step,loss\n"))
    assert [(log.seed, log.training().values[0]) for log in read_runs(f"{path}#fp8*")] == [("1", 4), ("2", 5)]
    with pytest.raises(CannotJudge, match="3 runs"):
        read_log(path)
    with pytest.raises(CannotJudge, match="no run that matches"):
        read_runs(f"{path}#fp4")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.floats(), min_size=2, max_size=30), st.sampled_from([1, 60]), st.sampled_from(",;\t "))
def test_any_floats_come_back_exactly(read, values, copies, delimiter):
    values = values * copies
    table = f"step{delimiter}loss\n" + "".join(f"{step}{delimiter}{value!r}\n" for step, value in enumerate(values))
    lines = "".join(json.dumps({"step": step, "loss": value}) + "\n" for step, value in enumerate(values))
    for text in (table, lines):
        assert str(read(text).training().values.tolist()) == str(values)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.sampled_from([CSV, JSONL, *TABLES.values()]), st.integers(0, 400), st.text('{}[]",;:\n\0-.e19 #', max_size=6))
def test_damage_is_read_or_refused_but_never_crashes(read, text, place, damage):
    try:
        log = read(text[:place] + damage + text[place + 2 :])
    except CannotJudge:
        return
    assert all((curve.steps[1:] > curve.steps[:-1]).all() for curve in log.curves.values())
