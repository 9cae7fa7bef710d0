"""The tutorial's commands, as a reader would type them, and the links and imports of all the docs."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.slow
def test_the_tutorial_leads_to_a_gated_commit(tmp_path):
    """Its first block installs fp8gate, which this environment has done."""
    (clone := tmp_path / "fp8gate").mkdir()
    (clone / "examples").symlink_to(ROOT / "examples")
    script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs" / "tutorial.md").read_text()))
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("FP8GATE", "MLFLOW", "PREFECT"))
    }
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    environment |= {
        f"GIT_{who}_{what}": "a@example.invalid" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
    }
    done = subprocess.run(["bash", "-e", "-c", script], cwd=clone, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"exit code (\d)\n", done.stdout) == ["3", "3"]
    assert done.stdout.count("Verdict: PASS") >= 4, "init, the flow, and the gate twice"


def test_every_link_in_the_docs_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]*))?\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [
        str(name) for page in PAGES[1:] if f"({(name := page.relative_to(ROOT))})" not in PAGES[0].read_text()
    ] == []


def test_all_that_the_docs_and_examples_import_exists_and_is_listed_as_public():
    listed = (ROOT / "docs" / "reference" / "library.md").read_text().partition("```")[0].splitlines()
    unlisted = set()
    for file in (*PAGES, *ROOT.glob("examples/**/*.py")):
        for module, names in re.findall(r"(?m)^from fp8gate\.([\w.]+) import (.+)", file.read_text()):
            for name in names.split(", "):
                assert hasattr(importlib.import_module(f"fp8gate.{module}"), name)
                if not any(f"`{module}." in line and re.search(rf"[`.]{name}\b", line) for line in listed):
                    unlisted.add(f"{module}.{name}")
    assert unlisted == set()
