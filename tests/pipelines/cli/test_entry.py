import json
import re
from pathlib import Path

import pytest

from fp8gate.pipelines.cli import main
from fp8gate.pipelines.cli.commands.daily import gate


def test_a_crash_is_exit_code_2_and_replaces_an_earlier_pass(tmp_path, monkeypatch, capsys):
    report = tmp_path / "report.json"
    report.write_text('{"verdict": "pass"}')
    monkeypatch.setattr(gate, "run", lambda args: 1 / 0)
    assert main(["gate", "--json", str(report)]) == 2
    assert json.loads(report.read_text())["verdict"] == "error"
    assert capsys.readouterr().err.startswith("fp8gate: ZeroDivisionError")


def test_the_report_never_overwrites_an_input(tmp_path, capsys):
    log = tmp_path / "run.json"
    log.write_text("the only copy")
    assert main(["compare", "--baseline", "other", "--candidate", str(log), "--json", str(log)]) == 2
    assert log.read_text() == "the only copy"
    assert "would overwrite" in capsys.readouterr().err


def test_no_command_and_an_unknown_one_are_refused():
    assert main([]) == main(["launch"]) == 2


def test_help_lists_every_command_module_once_with_the_daily_ones_first(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    listed = re.findall(r"^  ([a-z][a-z-]+)  ", capsys.readouterr().out, re.MULTILINE)
    modules = Path(gate.__file__).parents[1].rglob("[!_]*.py")
    assert sorted(listed) == sorted(each.stem.replace("_", "-") for each in modules)
    assert listed.index("run") < listed.index("gate") < listed.index("serve") < listed.index("bench")
