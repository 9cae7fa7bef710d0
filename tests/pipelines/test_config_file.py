"""A config that was meant is read, or the flow is refused."""

import json

import pytest

from fp8gate.pipelines.target import Arguments, open_target
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

MINE = "model: {_target_: net.build}\n"


@pytest.fixture
def judged(new_project):
    project = new_project()

    def judged(files, folder=".", *overrides, uncommitted=(), config=None):
        for name, text in (files | {"sub/net.py": ""}).items():
            (project.repo / name).parent.mkdir(parents=True, exist_ok=True)
            (project.repo / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        project.commit()
        for name, text in dict(uncommitted).items():
            (project.repo / name).write_text(text)
        arguments = Arguments.of(overrides, config and project.repo / config, project.repo / folder, "HEAD", False)
        with open_target(arguments) as target:
            return target.revision.folder, target.file, target.config.model.kind

    return judged


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((name, MINE) for name in ("fp8gate.yml", "FP8GATE.yaml", ".fp8gate.yaml", "fp8-gate.yaml", "fp8gate.ci.yml")),
        *((name, MINE) for name in ("fp8gate.yaml.txt", "sub/fp8gate.yaml", "a/b/fp8gate.yml")),
        ("fp8gate.yml", MINE.encode("utf-16")),
        ("fp8gate.yml", "model: [not closed"),
        ("fp8gate.json", '{"model": {"_target_": "net.build"}}'),
        ("fp8gate.toml", '[model]\n_target_ = "net.build"\n'),
        ("pyproject.toml", '[tool.fp8gate.model]\n_target_ = "net.build"\n'),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_config_that_would_not_be_read_is_refused(judged, name, text):
    with pytest.raises(CannotJudge, match=f"{name}.* would not be read"):
        judged({name: text})


def test_so_is_one_above_one_beside_the_real_one_and_one_that_the_commit_lacks(judged):
    with pytest.raises(CannotJudge, match=r"the commit lacks fp8gate\.yaml"):
        judged({}, uncommitted={"fp8gate.yaml": MINE})
    with pytest.raises(CannotJudge, match=r"fp8gate\.yaml would not be read"):
        judged({"fp8gate.yaml": MINE}, "sub")
    with pytest.raises(CannotJudge, match="keep only"):
        judged({"fp8gate.yml": MINE})


def test_other_files_that_are_named_after_fp8gate_are_no_config(judged):
    files = {
        ".github/workflows/fp8gate.yml": "name: fp8gate\non: push\njobs: {}\n",
        "ci/fp8gate.yml": "stages: [test]\nvalidate: {script: fp8gate run}\n",
        "fp8gate-policy.yaml": "profile: smoke\nrecipes: [blockwise]\n",
        "fp8gate.json": json.dumps(Report([], extra={"profile": "smoke"}).to_json()),
        "pyproject.toml": 'dependencies = ["fp8gate"]\n',
    }
    assert judged(files) == (".", None, "llama")


def test_each_cure_works(judged):
    files = {"sub/fp8gate.yaml": MINE, "sub/fp8gate-release.yaml": MINE}
    assert judged(files, "sub") == ("sub", "sub/fp8gate.yaml", "custom")
    assert judged(files, config="sub/fp8gate.yaml") == (".", "sub/fp8gate.yaml", "custom")
    assert judged(files, ".", "model=tiny") == (".", None, "llama")


def test_a_named_config_is_read_as_the_commit_has_it_or_is_said_not_to_be_in_it(judged):
    edits = {"ci.yaml": "model: tiny\n", "new.yaml": MINE}
    assert judged({"ci.yaml": MINE}, "sub", uncommitted=edits, config="ci.yaml") == ("sub", "ci.yaml", "custom")
    assert judged({}, uncommitted={"later.yaml": MINE}, config="later.yaml")[1].endswith("yaml (not in the commit)")


@pytest.mark.parametrize(
    ("own", "words", "expected"),
    [
        (MINE, ["model=tiny"], "model"),
        (MINE, ["--config"], "model"),
        (MINE, ["train.steps=200"], None),
        ("model: {kind: hf, name: gpt2}\n", ["model=tiny"], "model"),
        ("engine: {kind: command, command: python train.py}\n", ["--config"], "trainer"),
        ("engine: {kind: command, command: python train.py}\n", ["engine=torch"], "trainer"),
        ("own_layers: {classes: [net.Layer], switch: net.switch}\n", ["--config"], "FP8 layers"),
        ("model: moe\n", ["model=tiny"], None),
    ],
)
def test_a_built_in_model_does_not_stand_in_for_the_folders_own(tmp_path, own, words, expected):
    (tmp_path / "fp8gate.yaml").write_text(own)
    (other := tmp_path / "other.yaml").write_text("recipes: [delayed]\n")
    named = words == ["--config"]
    with open_target(Arguments.of([] if named else words, other if named else None, tmp_path, None, False)) as target:
        assert target.passed_over == expected
