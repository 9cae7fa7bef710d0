"""`check-gemm`, `check-linear` and `replay` on the code in `user_code/`."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from fp8gate.pipelines.cli import main


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def fp8gate(tmp_path, monkeypatch):
    """Run a command line beside the sample code; get its exit code and its report."""
    monkeypatch.chdir(Path(__file__).parent / "user_code")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("FP8GATE_HOME", str(tmp_path / "a home"))

    def run(line):
        path = tmp_path / "report.json"
        code = main([*shlex.split(line), "--json", str(path), *([] if "--device" in line else ["--device", "cpu"])])
        return code, json.loads(path.read_text())

    return run


def with_status(report, status):
    return {each["check"]: each for each in report["findings"] if each["status"] == status}


def replay_line(finding):
    return finding["details"]["replay"].removeprefix("fp8gate ")


@pytest.mark.parametrize(
    "arguments",
    [
        "sample_gemms:tiled --recipe mxfp8 --flavour fnuz",
        slow("sample_gemms:tiled --recipe tensorwise"),
        slow("sample_gemms:plain --recipe rowwise --seed 7"),
        slow("sample_gemms:crashes_when_ragged --recipe blockwise --multiple 16"),
        slow("fp8gate.kernels.gemm:block_scaled_mm --recipe blockwise --scale-rule exact"),
    ],
)
def test_a_correct_gemm_passes(fp8gate, arguments):
    code, report = fp8gate(f"check-gemm {arguments}")
    assert (code, {each["status"] for each in report["findings"]}) == (0, {"pass"})
    assert report["accumulation"]["bits"] >= 23
    assert report["error_against_k"][-1] == {"k": 32768, "error": pytest.approx(1, abs=0.01)}


def test_a_dlpack_result_passes_and_declined_cases_are_listed(fp8gate, capsys):
    code, report = fp8gate("check-gemm sample_gemms:declining --recipe blockwise")
    assert code == 0
    assert "ragged, fprop 133x171x333" in with_status(report, "warn")["coverage"]["details"]["declined"]
    assert "Declined" in capsys.readouterr().out
    assert report["accumulation"] is None


@pytest.mark.parametrize(
    ("function", "check"),
    [
        ("sums_padding", "fprop"),
        slow("races", "repeats"),
        slow("one_percent_high", "fprop"),
        slow("truncated_output", "fprop"),
        slow("swapped_grid", "wgrad"),
        slow("bf16_carry", "dgrad"),
        slow("drops_ragged_tail", "fprop"),
        slow("ignores_strides", "fprop"),
        slow("flushes_subnormals", "fprop"),
        slow("half_precision_scales", "fprop"),
        slow("hides_nan", "non-finite"),
        slow("scales_in_place", "inputs"),
        slow("transposed_result", "fprop"),
        slow("returns_nothing", "fprop"),
    ],
)
def test_a_wrong_gemm_fails_and_replays(fp8gate, function, check):
    code, report = fp8gate(f"check-gemm sample_gemms:{function} --recipe blockwise")
    assert code == 1
    line = replay_line(with_status(report, "fail")[check])
    assert fp8gate(line)[0] == 1
    assert fp8gate(line.replace(f":{function}", ":plain"))[0] == 0
    assert fp8gate(line.replace(f"sample_gemms:{function}", "emulated"))[0] == 2


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("check-gemm sample_gemms:declines_everything", 3),
        ("check-gemm sample_gemms:exits", 2),
        slow("check-gemm sample_gemms:crashes_when_ragged", 2),
        ("check-linear sample_layers:Exits", 2),
        ("check-linear torch.nn:Identity", 2),
    ],
)
def test_code_that_gives_no_answer_never_passes(fp8gate, line, code):
    assert fp8gate(f"{line} --recipe blockwise")[0] == code


@pytest.mark.parametrize(
    "arguments",
    [
        "Tensorwise --recipe tensorwise",
        slow("Delayed --recipe delayed"),
        slow("Rowwise --recipe rowwise"),
        slow("Blockwise --recipe blockwise"),
        slow("Mxfp8 --recipe mxfp8"),
        slow("Floored --recipe tensorwise --amax-floor 1e-4"),
        slow("DeepGemm --recipe blockwise --scale-rule exact --amax-floor 1e-4"),
    ],
)
def test_a_correct_layer_passes(fp8gate, arguments):
    code, report = fp8gate(f"check-linear sample_layers:{arguments}")
    assert code == 0
    assert {"fprop", "dgrad", "wgrad", "life", "repeats", "inputs"} <= with_status(report, "pass").keys()


@pytest.mark.parametrize(
    ("target", "recipe", "check", "words"),
    [
        ("sample_layers:Floored", "tensorwise", "fprop", "conforms with --amax-floor 0.0001"),
        slow("sample_layers:DeepGemm", "blockwise", "dgrad", "conforms with --scale-rule exact"),
        slow("sample_layers:TransposesBlocks", "blockwise", "wgrad", "out of bounds"),
        slow("sample_layers:NeverForgets", "delayed", "life", "once an old amax has left"),
        slow("sample_layers:LearnsFromEvaluation", "delayed", "life", "after an evaluation"),
        slow("sample_layers:ForgetsOnResume", "delayed", "life", "state_dict"),
        slow("torch.nn:Linear", "mxfp8", "fprop", "out of bounds"),
    ],
)
def test_a_wrong_layer_fails_and_replays(fp8gate, target, recipe, check, words):
    code, report = fp8gate(f"check-linear {target} --recipe {recipe}")
    finding = with_status(report, "fail")[check]
    assert code == 1
    assert words in finding["message"]
    assert fp8gate(replay_line(finding))[0] == 1
    assert fp8gate(replay_line(finding).replace(target, "emulated"))[0] == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "line", "code"),
    [
        ("torch", "check-gemm sample_libraries:cublas --recipe tensorwise --no-fast-fprop", 0),
        ("torch", "check-gemm sample_libraries:cublas_fast --recipe tensorwise --no-fast-fprop", 1),
        ("torchao", "check-linear sample_libraries:torchao_rowwise --recipe rowwise --multiple 16", 0),
        ("transformer_engine", "check-linear sample_libraries:te_blockwise --recipe blockwise --multiple 128", 0),
    ],
)
def test_libraries_on_fp8_hardware(fp8gate, library, line, code):
    pytest.importorskip(library)
    assert fp8gate(f"{line} --device cuda")[0] == code


def test_a_failure_that_cannot_be_saved_is_still_a_failure(fp8gate, tmp_path):
    (tmp_path / "a home").write_text("a file is in the way")
    code, report = fp8gate("check-gemm sample_gemms:returns_nothing --recipe tensorwise")
    assert code == 1
    assert "not saved" in with_status(report, "fail")["fprop"]["message"]


def test_the_report_says_what_was_declared(fp8gate):
    flags = "--recipe rowwise --amax-floor 0 --accumulator hopper --promote-every 256"
    declared = fp8gate(f"check-gemm sample_gemms:declines_everything {flags}")[1]["declared"]
    assert declared["recipe"]["amax_floor"] == 0
    assert [each["promote_every"] for each in declared["accumulations"].values()] == [None, 256, 256]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sample_gemms", "MODULE:NAME"),
        ("sample_gemms.py:plain", "such as sample_gemms:plain"),
        ("absent:plain", "No module named 'absent'"),
        ("sample_gemms:absent", "no attribute 'absent'"),
        ("sample_gemms:CALLS", "cannot be called"),
        ("sample_gemms:plain --block-k 100", "power of two"),
        ("sample_gemms:plain --accumulator volta", "unknown accumulator"),
        ("sample_gemms:plain --promote-every 128", "--accumulator"),
        ("sample_gemms:plain --accumulator ada --promote-every -1", "at least 1"),
        ("sample_gemms:plain --multiple 0", "--multiple"),
        ("sample_gemms:plain --seed -1", "--seed"),
        ("sample_gemms:plain --device tpu", "no device 'tpu'"),
    ],
)
def test_bad_input_gets_one_line(fp8gate, capsys, arguments, cause):
    assert fp8gate(f"check-gemm {arguments} --recipe blockwise")[0] == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_module_that_exits_on_import_does_not_pass(fp8gate, tmp_path, monkeypatch):
    (tmp_path / "leaves.py").write_text("raise SystemExit(0)")
    monkeypatch.chdir(tmp_path)
    code, report = fp8gate("check-gemm leaves:gemm --recipe blockwise")
    assert code == 2
    assert "SystemExit" in report["errors"][0]


def test_replay_refuses_what_it_cannot_read(fp8gate, tmp_path):
    np.savez(tmp_path / "pickled.npz", header=np.array([{"schema": 1}], dtype=object))
    np.savez(tmp_path / "newer.npz", header=np.frombuffer(b'{"schema": 2}', dtype=np.uint8))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "newer.npz").read_bytes()[:50])
    for name, cause in {"pickled": "damaged", "cut": "damaged", "newer": "upgrade", "absent": "not a file"}.items():
        code, report = fp8gate(f"replay {tmp_path / name}.npz emulated")
        assert code == 2
        assert cause in report["errors"][0]
