"""The command line: arguments in, text and exit codes out."""

from fp8gate.pipelines.cli.entry import main

__all__ = ["main"]
