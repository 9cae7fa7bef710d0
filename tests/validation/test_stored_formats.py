"""Version 1 of each stored format, as literal text. These must open in every later release."""

import json

from fp8gate.pipelines.settings import load_policy
from fp8gate.validation.arms import Request, read_arm
from fp8gate.validation.findings import Report
from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.gate.policy import shortfalls

FINDING = """{"stage": "convergence", "check": "parity", "subject": "blockwise", "status": "fail", "message": "worse",
 "value": 0.61, "limit": null, "required": true, "details": {"runs": 3}}"""
EVIDENCE = """{"schema": 1, "profile": "smoke", "commit": "c0", "tree": "t0", "dirty": false, "attested": true,
 "margin": 1.0, "least_progress": 20.0, "steps": 150, "long_steps": 0, "pairs": 3, "parameters": 393856,
 "backends": {"delayed": "emulated"}, "emulated": ["delayed"], "versions": {"torch": "2.13.0"},
 "hardware": {"device": "cpu"}, "data_digest": "d0", "verdict": "pass", "fp8_share": 0.83, "reason": "",
 "stages": {"conformance": "pass", "convergence": "pass", "stability": "pass", "throughput": "warn"}}"""


def test_a_report():
    stored = json.loads(f'{{"schema": 1, "verdict": "fail", "findings": [{FINDING}], "errors": [], "commit": "c0"}}')
    assert Report.from_json(stored).to_json() == stored


def test_the_evidence_in_mlflow():
    evidence = Evidence.from_json(stored := json.loads(EVIDENCE))
    assert stored.items() <= evidence.to_json().items()
    assert list(shortfalls(evidence, load_policy("smoke", None, default="release"))) == []


def test_an_arm(tmp_path):
    manifest = '{"schema": 1, "request": {"precision": "blockwise", "seed": 4, "steps": 2}, "rows": 2, "seconds": 1.5}'
    (tmp_path / "manifest.json").write_text(manifest)
    (tmp_path / "findings.json").write_text(f"[{FINDING}]")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "train/loss": null}\n{"step": 2, "train/loss": 2.5}\n')
    arm = read_arm(tmp_path)
    assert (arm.request, arm.final("train/loss"), arm.findings[0].value) == (Request("blockwise", 4, 2), 2.5, 0.61)
