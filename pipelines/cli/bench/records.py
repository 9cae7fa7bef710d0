"""What a benchmark ran on, for the head of its report."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fp8gate
from fp8gate.pipelines.runtime.terminal import plain
from fp8gate.validation.wording import markdown_table

if TYPE_CHECKING:
    import torch

BENCH_SCHEMA = 1


def header(args: argparse.Namespace, device: "torch.device") -> dict[str, Any]:
    """The keys that start every report's `bench` record."""
    from fp8gate.stages.training import environment

    return {
        "schema": BENCH_SCHEMA,
        "target": args.target,
        "hardware": environment.hardware(device),
        "versions": environment.versions(),
        "commit": _own_commit() or args.commit,
    }


def scope(record: Mapping[str, Any], *notes: str) -> str:
    """One line to stand above a table or plot."""
    versions = record["versions"]
    libraries = ", ".join(f"{name} {versions[name]}" for name in ("fp8gate", "torch", "cuda") if name in versions)
    where = ", ".join((record["hardware"]["name"], *notes))
    return plain(f"{where}; {libraries}; commit {record['commit'] or 'unknown'}")


def table(rows: Sequence[Sequence[str]]) -> str:
    return markdown_table(rows, aligned=True) + "\n"


def _own_commit() -> str | None:
    """Only a checkout of fp8gate has one. An installed copy may lie inside some other repository."""
    from fp8gate.pipelines.runtime.git import working_tree

    root = Path(fp8gate.__file__).resolve().parents[2]
    if not ((root / ".git").exists() and (root / "kernels" / "gemm.py").is_file()):
        return None
    revision = working_tree(root)
    return revision.commit and revision.commit[:10] + (" with uncommitted changes" if revision.dirty else "")
