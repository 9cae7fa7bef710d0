"""A change to anything that a training may use gives another fingerprint, and no other change does."""

import functools
import json
import os
import random
import runpy
import shutil
import sys

import pytest
import torch

from fp8gate.pipelines.jobs import engine as jobs
from fp8gate.pipelines.reuse import used_files
from fp8gate.pipelines.reuse.tree_digests import WorkingFiles, ignored_code_used, of_tree
from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.training.engines.command import engine as command_engine
from fp8gate.stages.training.engines.protocol import ArmJob, open_engine
from fp8gate.stages.training.user_code import installed
from fp8gate.stages.training.user_code.fingerprint import survey_code
from fp8gate.validation.arms import Request
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report

NET = """import torch
from torch import nn
def build():
    model = nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 32), nn.Linear(32, 256))
    {}
    return model
"""
SETTINGS = [
    "device=cpu",
    "recipes=[tensorwise]",
    "train.evaluation_batches=1",
    "train.steps=4",
    "train.sequence_length=16",
]
OWN = [*SETTINGS, "data=text", "data.path=corpus.txt", "model=custom", "+model._target_=net.build"]
COMMAND = ["device=cpu", "engine=command", "engine.command=['{python}','{seed}','{precision}','{steps}']"]
MODULES = ("net", "ops", "mypkg")
NAMES = ["mm.py", "table.bin", "Makefile", ".env", "run.log", "old.pyc", "a b.txt", "ü\n.md", "-x", "*", "report.json"]
FOLDERS = ["", "ops", ".hidden", "__pycache__", "build", "venv", "sub/deep", "linked", "library"]


@pytest.fixture
def project(new_project, monkeypatch):
    project = new_project()
    write(project.repo, {"net.py": NET.format("pass"), ".gitignore": "__pycache__\nignored\n"})
    project.commit(**{"corpus.txt": "".join(f"{n} squared is {n * n}.\n" for n in range(400))})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(installed, "distributions", list)
    monkeypatch.setattr(command_engine, "distributions", list)
    with project.here():
        yield project
    forget()


@used_files.unwatched()
def write(folder, files):
    """As another process would."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def forget():
    """As in a new worker."""
    jobs._engine = None
    if used_files._reads:
        used_files.watch_reads(used_files._reads.root / "nowhere")
    for name in [name for name in sys.modules if name.partition(".")[0] in MODULES]:
        del sys.modules[name]
    sys.path_importer_cache.clear()
    installed._is_copy.cache_clear()


@functools.cache
def own_config(*overrides):
    return load_config([*OWN, *overrides])


def flow(*overrides, meanwhile=lambda: None):
    """The fingerprint under which a flow keeps its results, if its job does `meanwhile`."""
    forget()
    config = own_config(*overrides)
    setup = jobs.survey(None, config)
    meanwhile()
    jobs.engine_for(config, setup)
    return setup.workload_digest


def test_changing_one_file_of_any_name_changes_the_fingerprint(project, new_project):
    rng, library, model = random.Random(0), new_project(), torch.nn.Linear(2, 2)
    library.commit(first="")
    project.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", str(library.repo), "library")
    (project.folder / "outside").mkdir()
    (project.repo / "linked").symlink_to(project.folder / "outside")
    suffixes = ["".join(rng.choices("abcjlopsy.", k=rng.randint(1, 4))) for _ in range(8)]
    names = [*NAMES, *(f"file.{suffix}x" for suffix in suffixes)]
    paths = {os.path.join(folder, name) for folder in FOLDERS for name in rng.sample(names, 2)}
    paths = sorted({*paths, *NAMES} - {f"linked/{name}" for name in ("run.log", "old.pyc", "report.json")})
    write(project.repo, dict.fromkeys(paths, json.dumps(Report([]).to_json())))
    write(project.repo, {"ops/.gitignore": "*.o\nbuild/*\n", "build/.gitignore": "*", "venv/pyvenv.cfg": ""})
    project.git("-C", "library", "add", "--force", ".")
    project.git("add", "--force", ".")
    own, command = load_config(OWN), open_engine(load_config(COMMAND))
    seen = set()
    for path in [None, *paths]:
        if path:
            with (project.repo / path).open("a") as file:
                file.write(" ")
        now = {survey_code(own, model, WorkingFiles())[0], command.survey(WorkingFiles()).workload_digest}
        assert not now & seen, path
        seen |= now


def test_so_do_a_deletion_a_new_name_and_a_new_mode(project):
    write(project.repo, {"run.sh": ""})
    project.commit()
    seen = [flow()]
    for change in (lambda: os.chmod("run.sh", 0o755), lambda: os.rename("run.sh", "go.sh"), lambda: os.remove("go.sh")):
        change()
        seen.append(flow())
    assert len(set(seen)) == 4


def test_a_checkout_shares_the_working_trees_fingerprint_and_another_folder_does_not(project, monkeypatch):
    write(
        project.repo,
        {"other/net.py": NET.format("pass"), "other/corpus.txt": (project.repo / "corpus.txt").read_text()},
    )
    commit, here = project.commit("parity: {margin: 2}"), flow()
    write(project.repo, {"run.log": "", "out.json": json.dumps(Report([]).to_json()), "ignored/loss.csv": ""})
    project.git("rm", "-q", "fp8gate.yaml")
    assert flow() == here
    with monkeypatch.context() as patch, git.checkout(project.repo, git.resolve(project.repo, commit)) as folder:
        patch.chdir(folder)
        assert flow() == here
        patch.chdir("other")
        assert flow() != here


@pytest.mark.parametrize("how", ["register_buffer('table', {}, persistent=False)", "table = {}"])
def test_a_tensor_that_the_model_loads_from_anywhere_counts(project, how):
    table = project.folder / "table.pt"
    write(project.repo, {"net.py": NET.format("model." + how.format(f"torch.load({str(table)!r})"))})
    seen = set()
    for value in (0.0, 1.0, 0.0):
        torch.save(torch.tensor(value), table)
        seen.add(flow())
    assert len(seen) == 2


@pytest.mark.parametrize(
    "name", ["ignored/ops.py", "../elsewhere/ops.py", "ignored/tiles.json", "docs/ops.py", "a.log"]
)
def test_a_file_that_is_first_used_during_training_counts(project, name):
    file = (project.repo / name).resolve()
    sys.path.append(str(file.parent))

    def judged(text):
        write(file.parent, {file.name: text})
        return flow("reuse.ignore=['*']", meanwhile=lambda: __import__("ops") if "ops" in name else file.read_text())

    first, again, changed, back = (judged(text) for text in ("1", "1", "22", "1"))
    assert first == again == back != changed


def test_so_does_a_file_anywhere_that_the_users_code_reads_late(project):
    table = project.folder / "table.pt"
    project.commit(**{"ops.py": f"import torch\ndef load(): return torch.load({str(table)!r})"})

    def judged(value, afterwards=lambda: None):
        save(value)
        return flow(meanwhile=lambda: (__import__("ops").load(), afterwards()))

    @used_files.unwatched()
    def save(value):
        with table.open("wb") as file:
            torch.save(value, file)

    assert judged(1) == judged(1) != judged(2)
    assert judged(1, afterwards=lambda: save(3)) != judged(1), "a table that changes under a flow ends its reuse"


def test_named_paths_do_not_matter_unless_they_could_hide_a_change(project):
    files = ["docs/a.md", "docs/conf.py", "README.md", "docs/job.toml", "docs/mm.cuh", "docs/table", "notes.md"]
    write(project.repo, dict.fromkeys(files, "") | {"docs/table": "\0"})
    project.commit()
    ignore = "reuse.ignore=[docs/,README.*]"
    command = open_engine(load_config([*COMMAND, ignore]))
    for judged, matter in ((lambda: flow(ignore), files[4:]), (lambda: command.survey(WorkingFiles()), None)):
        changed = []
        for name in files:
            before = judged()
            write(project.repo, {name: (project.repo / name).read_text() + "#"})
            changed += [name] * (judged() != before)
        assert changed == (matter or [name for name in files if name not in ("docs/a.md", "README.md")])


def test_an_edit_during_a_flow_is_refused_even_if_it_was_undone(project):
    def edit():
        write(project.repo, {"ops.py": "22"})

    def edit_import_and_undo():
        edit()
        __import__("ops")
        write(project.repo, {"ops.py": "1"})

    for meanwhile in (edit, edit_import_and_undo):
        project.commit(**{"ops.py": "1"})
        with pytest.raises(CannotJudge, match="changed while the flow was running"):
            flow(meanwhile=meanwhile)
    assert flow(meanwhile=lambda: write(project.repo, {"nohup.out": "the flow's own output"}))


def test_a_trainer_of_ones_own_is_held_to_its_tree_and_its_ignored_code(project, monkeypatch):
    engine, files = open_engine(load_config(COMMAND)), WorkingFiles()
    for name in ("job.args", "ignored/kernel.so"):
        write(project.repo, {name: "1"})
        project.commit()
        engine.require_unchanged(setup := engine.survey(files), files)
        write(project.repo, {name: "22"})
        with pytest.raises(CannotJudge, match="changed while the flow"):
            engine.require_unchanged(setup, files)
        assert engine.survey(files).workload_digest != setup.workload_digest
    monkeypatch.setattr(command_engine, "run_trainer", lambda *_: write(project.repo, {"net.py": NET.format("pass")}))
    with pytest.raises(CannotJudge, match="changed while the flow"):
        engine.train(ArmJob(request=Request("bf16", 0, 2), outputs=project.home / "outputs"), files, print)


def test_a_damaged_note_vouches_for_nothing(project):
    before = flow()
    (project.home / "used" / f"{before}.json").write_text("{")
    assert before != flow() == flow()


@pytest.mark.parametrize("site", ["lib/site-packages", "repo/ignored/lib"])
@pytest.mark.parametrize(
    ("files", "refusal"),
    [
        ({}, None),
        ({"python/mypkg/__init__.py": "raise RuntimeError"}, "differs from the tree's python/mypkg/__init__.py"),
        ({"python/mypkg/late.py": "raise RuntimeError"}, "differs from the tree's python/mypkg/late.py"),
        ({"python/mypkg/late.py": None}, "late.py is not in the tree's python/mypkg"),
        ({"python/mypkg/mm.cu": "new"}, "differs from the tree's python/mypkg/mm.cu"),
        ({"python/mypkg/conversion.cu": "new"}, "differs from the tree's python/mypkg/conversion.cu"),
        ({"tests/torch/__init__.py": "", "tests/torch/test_it.py": ""}, None),
    ],
)
def test_an_installed_copy_stands_in_only_if_it_is_the_same(project, site, files, refusal):
    write(project.repo, {"python/mypkg/__init__.py": NET.format("pass"), "python/mypkg/late.py": ""})
    write(project.repo, {"python/mypkg/mm.cu": "old", "python/mypkg/conversion.cu": "old"})
    shutil.copytree(project.repo / "python", project.folder / site)
    sys.path.append(str(project.folder / site))
    for name, text in files.items():
        os.remove(name) if text is None else write(project.repo, {name: text})
    project.commit()
    try:
        found = flow("++model._target_=mypkg.build", meanwhile=lambda: __import__("mypkg.late")) and None
    except CannotJudge as error:
        found = str(error)
    assert refusal in found if refusal else found is None


def test_a_package_that_the_tree_lacks_is_named_and_is_refused_if_it_is_the_trees_own_project(project):
    site, record = project.folder / "site-packages", "my_project-1.0.dist-info"
    write(site, {f"{record}/METADATA": "Name: my-project\nVersion: 1.0\n", f"{record}/RECORD": "mypkg/__init__.py,,\n"})
    write(site, {"mypkg/__init__.py": NET.format("pass")})
    sys.path.append(str(site))
    setup = jobs.survey(None, own_config("++model._target_=mypkg.build"))
    assert f"mypkg is imported from {site}/mypkg/__init__.py, not from the judged files" in setup.notes
    project.commit(**{"pyproject.toml": '[project]\nname = "my-project"\n'})
    with pytest.raises(CannotJudge, match=r"mypkg/__init__\.py is not in the tree"):
        flow("++model._target_=mypkg.build")


def test_an_edit_that_git_status_passes_over_makes_the_tree_dirty(project):
    project.git("update-index", "--assume-unchanged", "net.py")
    assert not git.working_tree(project.repo).dirty
    write(project.repo, {"net.py": "edited", "ignored/net.py": ""})
    assert git.working_tree(project.repo).changed == ("net.py",)
    assert "ignored" in git.working_tree(project.repo / "ignored").changed


@pytest.mark.parametrize("home", [".", ".."])
def test_a_home_around_the_repository_hides_none_of_its_files(project, monkeypatch, home):
    monkeypatch.setenv("FP8GATE_HOME", str((project.repo / home).resolve()))
    monkeypatch.chdir(project.folder.parent)
    write(project.repo, {"ops.py": "1"})
    assert git.working_tree(project.repo).changed == ("ops.py",)
    assert "ops.py" in of_tree(project.repo).held


@pytest.mark.parametrize(
    ("name", "text", "counts"),
    [
        ("ignored/ops.py", "kernel = 1", True),
        ("ignored/conversion.py", "kernel = 1", True),
        ("ignored/_version.py", "version = 1", False),
        ("ignored/ops.py", "# Generated by make. Do not edit.", False),
        ("ignored/ops.py", NET.format("pass"), False),
        ("ignored/clone/ops.py", "kernel = 1", False),
        ("ignored/ops.so", "", False),
    ],
    ids=["written", "named like a version", "version", "marked", "copy", "library", "extension"],
)
def test_ignored_code_that_ran_is_named_unless_a_build_or_a_library_supplies_it(project, name, text, counts):
    write(project.repo, {name: text, "ignored/unused.py": "unused = 1", "ignored/clone/.git/HEAD": ""})
    file = project.repo / name
    used = flow(meanwhile=file.read_bytes if file.suffix == ".so" else lambda: runpy.run_path(str(file)))
    assert ignored_code_used(used, project.repo) == [name] * counts
