import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from fp8gate.pipelines.jobs.arm import write_arm
from fp8gate.pipelines.jobs.metric_stream import MOST_VALUES, Stream
from fp8gate.pipelines.reuse.tree_digests import WorkingFiles
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.stability.judging import judge_long_run
from fp8gate.stages.stability.stress import judge_ladder, judge_warmup
from fp8gate.stages.tools.faults.outlier import GrowsAnOutlier
from fp8gate.stages.training.checkpoints import Checkpoints
from fp8gate.stages.training.engines.local import LocalEngine
from fp8gate.stages.training.engines.protocol import ArmJob
from fp8gate.stages.training.probes.early_readings import Readings
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.arms import LADDER, LONG, NO_WARMUP, Arm, Request, read_arm
from fp8gate.validation.curve import Curve
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.pairs import Pair

SMALL = [
    *("model.layers=1", "model.width=32", "model.ffn_width=64", "train.sequence_length=32", "device=cpu"),
    *(
        "train.learning_rate=1.5e-3",
        "train.evaluations=1",
        "train.evaluation_batches=2",
        "recipes=[delayed]",
        "probes.interval=1000",
    ),
    *("stability.checkpoint_interval=8", "stability.watch_interval=5", "stability.patience=15"),
    *("stability.ladder.rungs=3", "stability.ladder.steps=4", "stability.ladder.factor=3"),
]


class Crash(Exception):
    pass


@pytest.fixture(scope="module")
def plan():
    return LocalEngine(load_config(SMALL))


def run(plan, folder, request, *, before_step=None, trainer_class=Trainer, stream=None):
    """`before_step` may meddle with the trainer."""

    class Meddled(trainer_class):
        def step(self, *args):
            if before_step:
                before_step(self)
            return super().step(*args)

    setup, plan = plan.survey(WorkingFiles()), copy.copy(plan)
    plan.trainer = lambda config, **own: Meddled(config, plan.workload, plan.device, **own)
    job = ArmJob(request=request, checkpoints=folder / "work")
    write_arm(plan, job, folder / "arm", setup, lambda steps: None, stream)
    return read_arm(folder / "arm")


def crash(plan, folder, request, after, also=lambda trainer: None):
    def before_step(trainer):
        also(trainer)
        if trainer.steps_done == after:
            raise Crash

    with pytest.raises(Crash):
        run(plan, folder, request, before_step=before_step)


def numbers(arm):
    return {
        name: (each.steps.tolist(), each.values.tolist()) for name, each in arm.curves.items() if "memory" not in name
    }


SHORT = Request("delayed", 0, 24, LONG)


@pytest.fixture(scope="module")
def whole(plan, tmp_path_factory):
    return run(plan, tmp_path_factory.mktemp("whole"), SHORT)


def test_readings_and_checkpoints_change_no_number(plan, whole, tmp_path):
    plain = numbers(run(plan, tmp_path, Request("delayed", 0, 24)))
    assert {name: each for name, each in numbers(whole).items() if not name.startswith("watch/")} == plain
    assert whole.curves["watch/blocks.0.attention/softmax/logit"].steps.tolist() == [5, 10, 15, 20]
    assert not (whole.folder.parent / "work").exists()


def test_a_run_that_crashes_twice_ends_as_one_that_never_did(plan, whole, tmp_path):
    crash(plan, tmp_path, SHORT, 11)
    crash(plan, tmp_path, SHORT, 21)
    resumed = run(plan, tmp_path, SHORT)
    assert resumed.manifest["resumed_at"] == [8, 16]
    assert numbers(resumed) == numbers(whole)
    assert resumed.manifest["rows"] == whole.manifest["rows"]


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "resumed_at"),
    [
        ("step16-rank0.pt", flip_a_bit, [8]),
        ("step16-rank0.pt", lambda file: file.write_bytes(file.read_bytes()[:1000]), [8]),
        ("metrics-rank0.jsonl", Path.unlink, []),
    ],
)
def test_damage_costs_steps_and_changes_nothing(plan, whole, tmp_path, name, damage, resumed_at):
    crash(plan, tmp_path, SHORT, 17)
    damage(tmp_path / "work" / name)
    resumed = run(plan, tmp_path, SHORT)
    assert (resumed.manifest["resumed_at"], numbers(resumed)) == (resumed_at, numbers(whole))


def test_a_write_that_fails_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    checkpoints = Checkpoints(tmp_path, 0)
    checkpoints.write(1, {"weights": torch.ones(3)})

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", disk_full)
        with pytest.raises(CannotJudge, match="No space left on device"):
            checkpoints.write(2, {})
    assert [file.name for file in tmp_path.iterdir()] == ["step1-rank0.pt"]
    checkpoints.write(3, {"schema": 2})
    with pytest.raises(CannotJudge, match="upgrade fp8gate"):
        checkpoints.read(3)


def test_what_the_probes_found_before_a_crash_still_fails_the_run(plan, tmp_path):
    def unprimed(trainer):
        trainer.prime = lambda conversion: None

    crash(plan, tmp_path, Request("delayed", 0, 10, LONG), 9, also=unprimed)
    resumed = run(plan, tmp_path, Request("delayed", 0, 10, LONG))
    assert resumed.manifest["resumed_at"] == [8]
    assert next(each for each in resumed.findings if each.check == "scales").status == "fail"


@pytest.mark.parametrize(("harm", "reason"), [(math.nan, "not finite at step 44"), (60.0, "from step 44 to step 59")])
def test_divergence_stops_the_run_and_leaves_what_reproduces_it(plan, tmp_path, harm, reason):
    def wreck(trainer):
        if trainer.steps_done == 43:
            trainer.model.head.weight.data.mul_(-harm)

    arm = run(plan, tmp_path, Request("delayed", 0, 500, LONG), before_step=wreck)
    stopped = arm.manifest["stopped"]
    assert stopped["reason"].endswith(reason)
    assert arm.manifest["steps_done"] <= 60
    assert sorted(file.name for file in (tmp_path / "work").iterdir()) == ["batches.pt", "step40-rank0.pt"]
    assert torch.equal(torch.load(stopped["batches"])["batches"][44], plan.workload.data.batches.train(0, 43))
    assert all(each.isfinite().all() for each in torch.load(stopped["checkpoint"])["trainer"]["model"].values())
    sound = fake("bf16", 0, [5, 2], steps=500)
    verdict = judge_long_run(Pair(arm, sound), 1.0)[0]
    assert (verdict.check, verdict.status, verdict.value) == ("long_divergence", "fail", 44)
    with pytest.raises(CannotJudge, match=r"the baseline .* was stopped"):
        judge_long_run(Pair(sound, arm), 1.0)


def test_readings_are_what_the_tensors_give(plan):
    with plan.trainer(plan.config, seed=0, backend=plan.backends["delayed"]) as trainer:
        trainer.switch(trainer.backend)
        block, seen, rows = trainer.model.blocks[0], {}, {}
        block.mlp.down.register_forward_pre_hook(lambda _, inputs: seen.update(x=inputs[0].detach().flatten(0, 1)))
        attend = block.attention.attend

        def noting(q, k, v, **options):
            seen.update(q=q[0].detach(), k=k[0].detach())
            return attend(q, k, v, **options)

        block.attention.attend = noting
        state = trainer.backend.delayed_state(block.mlp.down)["input"]
        scale = float(state.scale.mul_(8))
        trainer.step(lambda: Readings(trainer).watch(1, lambda step, metrics: rows.update(metrics)))
    x, logits = seen["x"].abs().numpy(), np.tril(np.einsum("hqd,hkd->hqk", seen["q"], seen["k"]))
    expected = {
        "mlp.down/input/amax": x.max(),
        "mlp.down/input/outlier": x.max() / np.sort(x.max(axis=0))[31],
        "mlp.down/input/overshoot": x.max() * scale / 448,
        "mlp.down/input/saturation": (x * scale > 448 * 1.001).mean(),
        "mlp.down/input/underflow": ((x * scale <= 2.0**-10) & (x > 0)).mean(),
        "attention/softmax/logit": np.abs(logits).max() / math.sqrt(8),
    }
    assert expected["mlp.down/input/saturation"] > 0
    assert {name: rows[f"watch/blocks.0.{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_a_growing_outlier_is_announced_while_the_loss_still_matches_bf16(plan, tmp_path):
    request, batches, said = Request("delayed", 0, 200, LONG), [], []
    stream = Stream(request, lambda _, rows: batches.append(rows), said.append)
    arm = run(plan, tmp_path / "fp8", request, trainer_class=GrowsAnOutlier, stream=stream)
    baseline = run(plan, tmp_path / "bf16", Request("bf16", 0, 200, LONG), trainer_class=GrowsAnOutlier)
    found = {each.check: each for each in judge_long_run(Pair(arm, baseline), 1.0)}
    outlier = found["long_swiglu_outliers"]
    assert (outlier.status, outlier.details["layer"]) == ("warn", "blocks.0.mlp.down")
    assert outlier.message.endswith("(the baseline shows it too)")
    gaps = arm.curves["train/loss"].values / baseline.curves["train/loss"].values - 1
    step = outlier.details["step"]
    assert abs(gaps[step - 20 : step].mean()) < 0.002 < gaps[-20:].mean()
    assert "blocks.0.mlp" in said[0]

    streamed = [step for rows in batches for step, row in rows if "train/loss" in row]
    assert streamed == list(range(1, len(streamed) + 1))
    assert len(streamed) > 100
    assert max(sum(len(row) for _, row in rows[:-1]) for rows in batches) < MOST_VALUES


def test_the_ladder_raises_the_rate_rung_by_rung_and_a_cold_arm_starts_in_fp8(plan, tmp_path):
    trainers = []
    arm = run(
        plan,
        tmp_path / "ladder",
        Request("delayed", 0, 12, LADDER),
        before_step=lambda each: trainers.append((each.schedule(), each)),
    )
    assert [share for share, _ in trainers] == [0.5, 1, 1, 1, 3, 3, 3, 3, 9, 9, 9, 9]
    assert trainers[0][1].optimiser.param_groups[0]["lr"] == 9 * plan.config.train.learning_rate
    assert arm.curves["held_out/loss"].steps.tolist() == [0, 4, 8, 12]
    assert run(plan, tmp_path / "cold", Request("delayed", 0, 2, NO_WARMUP)).manifest["bf16_steps"] == 0


def fake(precision, seed, losses, steps=12):
    at = np.linspace(0, steps, len(losses)).astype(int)
    curves = {name: Curve(name, at, np.array(losses, float)) for name in ("held_out/loss", "held_out/loss_in_bf16")}
    return Arm(Path(), Request(precision, seed, steps), {"bf16_steps": 3}, curves, [])


HOLDS, LATE, EARLY, NAN = [5, 3, 2, 2.3], [5, 3, 2, 4], [5, 3, 9, 9], [5, 3, math.nan]


@pytest.mark.parametrize(
    ("own", "others", "status"),
    [
        ([LATE] * 3, [LATE] * 3, "pass"),
        ([HOLDS] * 3, [LATE] * 3, "pass"),
        ([[5, 3, 9, 2]] * 3, [LATE] * 3, "pass"),
        ([EARLY, LATE, LATE], [LATE] * 3, "pass"),
        ([EARLY] * 3, [LATE] * 3, "warn"),
        ([EARLY] * 2, [HOLDS] * 2, "warn"),
        ([EARLY, NAN, EARLY], [HOLDS] * 3, "fail"),
        ([HOLDS] * 3, [HOLDS] * 3, "warn"),
        ([LATE] * 3, [[5, 9, 9, 9]] * 3, "inconclusive"),
    ],
)
def test_the_ladder_blames_fp8_only_for_breaking_first(plan, own, others, status):
    pairs = [
        Pair(fake("delayed", seed, a), fake("bf16", seed, b))
        for seed, (a, b) in enumerate(zip(own, others, strict=True))
    ]
    assert judge_ladder(pairs, plan.config).status == status


@pytest.mark.parametrize(
    ("ends", "status", "words"),
    [
        ([2.02, 2.021, 2.019], "pass", "they help"),
        ([2.02, 1.98, 2.0], "pass", "no effect shows"),
        ([2.0, math.nan, 2.0], "warn", "1 of 3 seeds diverge"),
    ],
)
def test_the_warmup_comparison_says_what_the_bf16_steps_buy(ends, status, words):
    finding = judge_warmup(
        [Pair(fake("delayed", seed, [5, end]), fake("delayed", seed, [5, 2])) for seed, end in enumerate(ends)]
    )
    assert finding.status == status
    assert words in finding.message
    if words == "they help":
        assert finding.value == pytest.approx(100 * math.log(1.01), abs=1e-4)
