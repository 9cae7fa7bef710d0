import os
from pathlib import Path

from fp8gate.pipelines.reuse import trunks
from fp8gate.pipelines.reuse.trunks import Trunks
from fp8gate.validation.arms import Arm, Request


def baseline_in(store, age):
    folder = store.new()
    (folder / "state").write_bytes(bytes(100))
    os.utime(folder, (1000 - age,) * 2)
    return Arm(Path(), Request("bf16", 0, 9), {"trunk": {"name": folder.name, "steps": [2, 4]}}, {}, [])


def test_the_oldest_states_go_first_but_none_that_a_flow_is_using(tmp_path, monkeypatch):
    monkeypatch.setattr(trunks, "KEPT_BYTES", 150)
    with Trunks(tmp_path) as running:
        in_use = baseline_in(running, age=3)
        with Trunks(tmp_path) as other:
            old, new = baseline_in(other, age=2), baseline_in(other, age=1)
        assert [bool(running.of(each, {2})) for each in (in_use, old, new)] == [True, False, True]
        assert running.of(new, {2, 3}) is None
    assert len(list((tmp_path / "trunks").iterdir())) == 1
