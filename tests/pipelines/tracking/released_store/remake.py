"""Write `store.json.xz` again: python remake.py PATH/TO/fp8gate, where that program was installed from commit 6431b49.

It judges three commits of a small project, approves the first, and waives the third's failure. The file holds the
commits' files, the MLflow database as SQL, the flows' reports, and what that release's `gate` and `diff` answered.
The arms' curves are left out for their size, and the names of this machine and its user are replaced.
"""

import getpass
import json
import lzma
import os
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PLACE = "/FOLDER"
"""Stands for the folder that held the repository and the home."""
CONFIG = """device: cpu
workers: 1
recipes: [tensorwise]
model: {_target_: my_layers.build, width: 128}
own_layers: {classes: [my_layers.MyLinear], switch: my_layers.use_fp8}
data: {kind: text, path: corpus.txt}
train: {learning_rate: 3.0e-3}
"""
POLICY = "profile: smoke\nsame_libraries: false\n"


def commit(repo, files):
    """The same files give the same commit on any machine."""
    repo.mkdir(exist_ok=True)
    for name, text in files.items():
        (repo / name).write_text(text)
    identity = {"NAME": "test", "EMAIL": "test@example.invalid", "DATE": "2026-01-01T00:00:00Z"}
    environment = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in identity.items()}
    environment |= {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for words in (["init", "-q"], ["add", "."], ["commit", "-q", "-m", "change"], ["rev-parse", "HEAD"]):
        printed = subprocess.check_output(["git", *words], cwd=repo, env=environment, text=True)
    return printed.strip()


def versions_of_the_project():
    layers = (HERE.parents[3] / "examples" / "own_layers" / "my_layers.py").read_text()
    layers = layers.replace("for _ in range(2)", "for _ in range(3)")
    corpus = "".join(f"{n} squared is {n * n}.\n" for n in range(4000))
    return {
        "healthy": {"my_layers.py": layers, "corpus.txt": corpus, "fp8gate.yaml": CONFIG},
        "wrong dgrad": {"my_layers.py": layers.replace("return dy @ weight,", "return 1.5 * dy @ weight,")},
        "worse baseline": {"my_layers.py": layers.replace("nn.GELU()", "nn.GELU(), nn.Dropout(0.7)")},
    }


def main(program):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        repo, home, policy = folder / "repo", folder / "home", folder / "policy.yaml"
        policy.write_text(POLICY)

        def ask(*words):
            command = [program, *words, "--json", folder / "answer.json"]
            subprocess.run(command, cwd=repo, env=os.environ | {"FP8GATE_HOME": str(home)}, check=False)
            return json.loads((folder / "answer.json").read_text())

        def decide(*words):
            command = [program, *words, "--by", "ops"]
            subprocess.run(command, cwd=repo, env=os.environ | {"FP8GATE_HOME": str(home)}, check=True)

        files, commits, runs = versions_of_the_project(), {}, {}
        for name in files:
            commits[name] = commit(repo, files[name])
            runs[name] = ask("run", "--commit", commits[name])["mlflow_run"]
            if name == "healthy":
                decide("approve", runs[name], "--reason", "the first release")
        decide("waive", runs["worse baseline"], "--reason", "dropout, on purpose")
        gates = {name: ask("gate", "--commit", each, "--policy", policy) for name, each in commits.items()}
        diff = ask("diff", commits["healthy"], commits["worse baseline"])
        database = sqlite3.connect(home / "mlflow.db")
        for table in ("metrics", "latest_metrics"):
            database.execute(f"delete from {table} where run_uuid not in (?, ?, ?)", list(runs.values()))
        database.execute("update runs set user_id = 'ops' where user_id = ?", [getpass.getuser()])
        reports = {run: next((home / "artifacts").rglob(f"{run}/**/report.json")) for run in runs.values()}
        store = {
            "files": files,
            "commits": commits,
            "runs": runs,
            "database": "\n".join(database.iterdump()),
            "artifacts": {str(file.relative_to(home)): file.read_text() for file in reports.values()},
            "gate": gates,
            "diff": diff,
        }
        text = json.dumps(store, indent=1).replace(str(folder), PLACE)
    (HERE / "store.json.xz").write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
