"""`engine=command`, on a stand-in trainer that only prints losses."""

import shlex
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from fp8gate.pipelines.jobs.arm import train
from fp8gate.pipelines.jobs.engine import survey
from fp8gate.pipelines.reuse.arm_fingerprints import folder_name
from fp8gate.pipelines.reuse.tree_digests import of_tree
from fp8gate.pipelines.settings import load_config
from fp8gate.pipelines.tracking.flow_evidence import observed
from fp8gate.stages.conformance.stage import judge_conformance
from fp8gate.stages.convergence.judging import judge_baseline, judge_convergence
from fp8gate.stages.convergence.odds import judge_control, judge_odds, pairs_for_good_odds
from fp8gate.stages.stability.judging import judge_long_run, judge_stability
from fp8gate.stages.throughput.from_arms import judge_arm_speed
from fp8gate.stages.training.attach.provenance import foreign_code
from fp8gate.stages.training.engines.command.arguments import command_line, values_for
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.validation.arms import Request, read_arm
from fp8gate.validation.attestation import read_records
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Report, Status
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.pairs import Pair
from fp8gate.validation.rules import parity
from fp8gate.validation.rules.pairing import judge_arms

STEPS = 60
TRAINER = """
import random, sys
precision, seed, steps, quirk = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
fp8 = precision != "bf16" and quirk != "no_fp8"
noise = random.Random(f"{0 if quirk == 'one_seed' else seed} {fp8}")
first = {"from_zero": 0, "resumed": 1001}.get(quirk, 1)
last = first - 1 + {"short": steps - 9, "long": steps + 9}.get(quirk, steps)
for step in range(first, last + 1):
    if quirk == "nan" and fp8 and step == 30:
        sys.exit(print(f"step {step} | loss nan"))
    print(f"step {step} | loss {2 + 3 / (step - first + 1) + noise.gauss(0, 0.002):.6f}")
if quirk != "no_held_out":
    print(f"step {last} | val_loss {2 * (1.1 if quirk == 'worse' and fp8 else 1) + noise.gauss(0, 0.0005):.6f}")
if quirk == "crash":
    sys.exit("out of memory")
"""


class Trainer:
    def __init__(self, folder):
        self.folder = folder
        (folder / "tree" / "train.py").write_text(TRAINER)

    def config(self, quirk="none", **engine):
        command = ["{python}", "-S", "train.py", "{precision}", "{seed}", "{steps}", quirk]
        settings = {"engine": {"kind": "command", "command": command} | engine, "recipes": ["tensorwise"]}
        (file := self.folder / "settings.yaml").write_text(yaml.safe_dump(settings))
        return load_config([f"train.steps={STEPS}"], file)

    def arms(self, config, *requests):
        setup = survey(None, config)
        for request in requests:
            folder = self.folder / "home" / "arms" / folder_name(request, config, setup)
            train(lambda steps: None, config, setup, ArmJob(request=request), folder)
            yield read_arm(folder)

    def pairs(self, config):
        requests = [Request(name, seed, STEPS) for seed in range(3) for name in ("tensorwise", "bf16")]
        arms = list(self.arms(config, *requests))
        return list(map(Pair, arms[::2], arms[1::2]))

    def fingerprint(self, config):
        return folder_name(Request("bf16", 0, STEPS), config, survey(None, config))


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    (tmp_path / "tree").mkdir()
    monkeypatch.chdir(tmp_path / "tree")
    return Trainer(tmp_path)


def test_without_attach_curves_and_speed_are_judged_and_the_rest_is_named(trainer):
    config = trainer.config()
    pairs = trainer.pairs(config)
    findings = [
        *judge_baseline([pair.baseline for pair in pairs], config.parity),
        *judge_convergence(pairs, config.parity),
        *judge_arms(pairs),
        *judge_stability(pairs, config.parity.margin),
        judge_arm_speed(pairs, None, side_by_side=False),
    ]
    assert Report(findings).verdict == Report(judge_long_run(pairs[0], 1.0)).verdict == "pass"
    by_check = {each.check: each for each in findings}
    assert by_check["attestation"].message.startswith("unattested: the trainer does not call fp8gate.attach")
    assert by_check["parity_in_bf16"].status is by_check["saturation"].status is Status.SKIPPED
    assert Report(findings + judge_conformance(pairs[0].candidate)).verdict == "inconclusive"
    setup = survey(None, config)
    assert not observed(setup, Evidence(profile="smoke"), [pairs[0].candidate])[1].attested

    odds = {each.check: each for each in judge_odds(pairs, config.parity)}
    assert odds["odds"].value > 0.99
    assert judge_control(pairs, config.parity)[0].status is Status.FAIL


@pytest.mark.parametrize(
    ("quirk", "verdict", "message"),
    [
        ("no_fp8", "fail", "ignores the FP8 flag"),
        ("one_seed", "inconclusive", "seeds 0 and 1 give the same run"),
        ("worse", "fail", "worse by more than the margin"),
        ("nan", "fail", "stopped being finite at step 30"),
    ],
)
def test_what_the_curves_alone_show(trainer, quirk, verdict, message):
    config = trainer.config(quirk)
    pairs = trainer.pairs(config)
    report = Report(judge_convergence(pairs, config.parity) + judge_arms(pairs))
    assert report.verdict == verdict
    assert any(message in each.message for each in report.findings)
    if quirk == "worse":
        assert [each.status for each in judge_control(pairs, config.parity)] == [Status.PASS, Status.PASS]


def test_no_credential_in_a_command_or_its_output_is_kept(trainer):
    (trainer.folder / "tree" / "train.py").write_text(f"import sys; print('reading', sys.argv[4]){TRAINER}")
    (arm,) = trainer.arms(trainer.config("s3://me:SECRET@bucket/data"), Request("bf16", 0, STEPS))
    kept = {file.name: file for file in (trainer.folder / "home").rglob("*") if file.is_file()}
    assert [name for name, file in kept.items() if "SECRET" in file.read_text()] == []
    assert "reading s3://***@bucket/data" in kept["console.log"].read_text()
    assert arm.manifest["inputs"]["engine"]["command"][-1] == "s3://***@bucket/data"


@pytest.mark.parametrize("key", ["tokens", "config", "versions"])
def test_arms_that_differ_in_more_than_precision_cannot_pass(trainer, key):
    candidate, baseline = trainer.arms(trainer.config(), Request("tensorwise", 0, STEPS), Request("bf16", 0, STEPS))
    for arm, value in ((candidate, 2), (baseline, 1)):
        arm.manifest[key] = value if key == "tokens" else {"same": 0, "other": value}
    pairing = judge_arms([Pair(candidate, baseline)])[1]
    assert pairing.status is Status.INCONCLUSIVE
    assert f"has {'tokens' if key == 'tokens' else 'other'} 2, and its baseline 1" in pairing.message


@pytest.mark.parametrize(("quirk", "engine"), [("from_zero", {}), ("resumed", {"checkpoint_step": 1000})])
def test_steps_count_from_one_however_the_trainer_counts(trainer, quirk, engine):
    (arm,) = trainer.arms(trainer.config(quirk, **engine), Request("bf16", 0, STEPS))
    assert arm.curves["train/loss"].steps.tolist() == list(range(1, STEPS + 1))
    assert arm.final("held_out/loss") == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(
    ("quirk", "engine", "message"),
    [
        ("short", {}, "the run is short: 'loss' ends at step 51 of 60"),
        ("long", {}, "goes on to step 69, past step 60"),
        ("no_held_out", {}, "needs one held-out loss"),
        ("crash", {}, "exited with code 1"),
        ("none", {"log": "{output}/metrics.csv"}, "left no log at"),
        ("none", {"log": __file__}, "is older than this run"),
    ],
)
def test_a_broken_run_is_an_error_that_shows_its_output_and_leaves_no_arm(trainer, quirk, engine, message):
    with pytest.raises(CannotJudge, match=message) as error:
        list(trainer.arms(trainer.config(quirk, **engine), Request("bf16", 0, STEPS)))
    assert "| loss 2.0" in str(error.value)
    assert not list((trainer.folder / "home" / "arms").iterdir())


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"command": None}, "needs engine.command"),
        ({"command": "train {seed} {precision} {steps}"}, "one line with shell: true"),
        ({"command": ["train", "{precision}", "{steps}"]}, "must pass on {seed}"),
        ({"command": ["train", "{sead}"]}, "unknown placeholder {sead}"),
        ({"command": ["train", "{seed}", "{steps}", "-x{flags}"]}, "whole argument"),
        ({"checkpoint": "step-1000"}, "put {checkpoint} in the command"),
    ],
)
def test_a_bad_command_is_refused(trainer, engine, message):
    with pytest.raises(CannotJudge, match=message):
        trainer.config(**engine)


def test_values_stay_text_with_and_without_a_shell(trainer, tmp_path):
    checkpoint, flags = "a b; $(id) {seed}", {"tensorwise": ["--fp8", "it's {seed}"]}
    template = ["train", "{{seed}}={seed}", "{last_step}", "{flags}", "{checkpoint}"]
    engine = trainer.config(command=template, flags=flags, checkpoint=checkpoint, checkpoint_step=5).engine
    values = values_for(engine, Request("tensorwise", 7, 10), 0, tmp_path)
    expected = ["train", "{seed}=7", "15", "--fp8", "it's 7", checkpoint]
    assert command_line(engine, values) == expected
    shell, flag, line = command_line(replace(engine, command=" ".join(template), shell=True), values)
    assert (shell, flag, shlex.split(line)) == ("sh", "-c", expected)


def test_an_arm_is_reused_only_while_its_files_and_environment_are_known_to_be_the_same(trainer):
    data, image = trainer.folder / "data.bin", trainer.folder / "image"
    data.write_text("1")
    image.write_text("1")
    remote = ["sbatch", "{seed}", "{precision}", "{steps}"]
    config = trainer.config(command=remote, inputs=[str(data)], environment=["cat", str(image)])
    seen = [trainer.fingerprint(config)]
    assert trainer.fingerprint(config) == seen[0]
    for file in (data, image, trainer.folder / "tree" / "model.json"):
        file.write_text("2")
        seen.append(trainer.fingerprint(config))
    assert len(set(seen)) == 4
    assert trainer.fingerprint(trainer.config()) == trainer.fingerprint(trainer.config())
    assert trainer.fingerprint(trainer.config(command=remote)) != trainer.fingerprint(trainer.config(command=remote))


def test_code_from_outside_the_tree_is_named(tmp_path, monkeypatch):
    def loaded(name, path, text):
        (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        module = types.ModuleType(name)
        module.__file__ = str(file)
        return {name: module}

    script = loaded("__main__", "tree/train.py", "train()")
    loaded("", "tree/src/trainer/layers.py", "new()")
    loaded("", "tree/python/ops/mm.py", "newer()")
    sources = of_tree(tmp_path / "tree").sources
    cases = {
        "mounted elsewhere": loaded("helper", "mount/layers.py", "new()"),
        "a library": loaded("other.layers", "site-packages/other/layers.py", "old()"),
        "a stale install": loaded("trainer.layers", "site-packages/trainer/layers.py", "old()"),
        "a stale install of python/": loaded("ops.mm", "site-packages/ops/mm.py", "older()"),
        "written by a build": loaded("trainer._version", "build/trainer/_version.py", "version = 1"),
        "a stranger": loaded("patch", "elsewhere/patch.py", "patch()"),
    }
    found = {}
    for case, module in cases.items():
        with monkeypatch.context() as patch:
            patch.setattr(sys, "modules", script | module | {name: sys.modules[name] for name in ("hashlib",)})
            found[case] = foreign_code(sources)
    assert found["mounted elsewhere"] == found["a library"] == found["written by a build"] == []
    assert found["a stale install"][0].endswith("differs from the tree's src/trainer/layers.py")
    assert found["a stale install of python/"][0].endswith("differs from the tree's python/ops/mm.py")
    assert found["a stranger"][0].endswith("patch.py is not in the tree")


def test_records_of_another_schema_or_with_a_rank_missing_are_refused(tmp_path):

    stored = (Path(__file__).parents[1] / "attach" / "rank-0.json").read_text()
    (folder := tmp_path / ".fp8gate").mkdir()
    (folder / "rank-0.json").write_text(stored)
    (record,) = read_records(tmp_path)
    assert (record.steps, record.findings[0].status) == (2, Status.PASS)
    for text, message in [
        (stored.replace('"ranks": 1', '"ranks": 2'), "rank 1 of 2 left no record"),
        (stored.replace('"schema": 1', '"schema": 2'), "has schema 2"),
        (stored[:200], "is damaged"),
    ]:
        (folder / "rank-0.json").write_text(text)
        with pytest.raises(CannotJudge, match=message):
            read_records(tmp_path)


@pytest.mark.parametrize(("sd", "room"), [(0.1, 0.15), (0.3, 0.15), (0.3, 0.5)])
def test_the_pairs_for_good_odds_agree_with_a_simulation(sd, room):
    def odds(count):
        gaps = np.random.default_rng(1).normal(0, sd, (1500, count))
        return np.mean([parity.paired(each).against(room) is Status.PASS for each in gaps])

    count = pairs_for_good_odds(sd, room, parity.RISK_PER_LOOK)
    assert odds(count) > 0.875
    assert odds(count - 1) < 0.92
