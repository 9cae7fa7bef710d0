import json

import pytest

from fp8gate.pipelines.settings import load_config
from fp8gate.stages.training.engines.deepspeed_json import deepspeed_settings
from fp8gate.validation.errors import CannotJudge

USUAL = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 1,
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 6e-4, "betas": "auto", "eps": 1e-8}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "total_num_steps": "auto"}},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto"},
    "wandb": {"enabled": True},
    "steps_per_print": 2000,
}


@pytest.fixture(scope="module")
def settings_from(tmp_path_factory):
    file = tmp_path_factory.mktemp("deepspeed") / "ds.json"

    def read(content, *overrides):
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        config = load_config(["engine=deepspeed", "engine.ranks=2", f"engine.config={file}", *overrides])
        return deepspeed_settings(config, config.engine, 4)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_run_fills_in_what_the_file_leaves_open(settings_from, encoding):
    assert settings_from(json.dumps(USUAL).encode(encoding)) == {
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "overlap_comm": True},
        "zero_force_ds_cpu_optimizer": False,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train_batch_size": 8, "gradient_clipping": 0}, "gradient_clipping is 0, but .*; train_batch_size is 8"),
        ({"gradient_accumulation_steps": True}, "gradient_accumulation_steps is true"),
        ({"fp16": {"enabled": True}}, "fp16 cannot be used: the baseline must be BF16"),
        ({"zero_optimization": {"stage": 0}}, "must be 1, 2 or 3"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "cannot use nvme"),
        ({"zero_optimization": True}, "must be a JSON object"),
        ({"optimizer": {"type": "Lamb"}}, "may only describe the built-in AdamW"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "optimizer.params.lr is 0.1, but the run has 0.0006"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}, "the run has its own schedule"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel cannot be used"),
        (b'{"bf16": {}, "bf16": {}}', "bf16 is given twice"),
        (b"[1]", "must hold a JSON object"),
        (b"", "cannot read engine.config"),
        (b"[" * 100_000, "cannot read engine.config"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_contradicts_the_run_is_refused(settings_from, content, message):
    with pytest.raises(CannotJudge, match=message):
        settings_from(content)


def test_two_different_stages_are_refused(settings_from):
    with pytest.raises(CannotJudge, match=r"zero_optimization.stage is 3, but the run has 1"):
        settings_from(USUAL, "engine.zero=1")


def test_the_older_key_for_bf16_means_the_same(settings_from):
    assert settings_from({"bfloat16": {"enabled": True}}) == settings_from({"bf16": {"enabled": True}})
