"""The one list of the commands. Each is a module in its group's folder under `commands`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    folder: str
    title: str
    commands: dict[str, str]
    """By name, what each does."""


GROUPS = (
    Group(
        "daily",
        "Every day",
        {
            "init": "write fp8gate.yaml for this repository, and try it on one short arm",
            "run": "judge FP8 against BF16: conformance, convergence, stability and throughput",
            "gate": "exit by the recorded verdict for a commit",
            "tune": "search for the fastest recipe and layers that pass, or say to stay in BF16",
            "ui": "open MLflow on a table of the judged commits and recipes",
            "diff": "set two flows side by side: settings, gaps, speed and layer errors",
            "doctor": "list the recipes and backends that this machine can run, with the cure for the rest",
        },
    ),
    Group(
        "commits",
        "Many commits, and releases",
        {
            "serve": "judge each new commit of a branch, every night and on request, through a Prefect server",
            "bisect": "find the first commit that fails",
            "calibrate": "measure a workload's noise: the odds of a pass, its cost, and whether damage is noticed",
            "approve": "make a flow's baseline the one that later flows are held to",
            "waive": "set a flow's failure aside, with a recorded reason",
            "prune": "free disk space in the home, by age or size; evidence is kept",
        },
    ),
    Group(
        "logs",
        "Logs that you already have",
        {
            "compare": "judge parity and stability from existing training logs",
            "inspect": "show what is read from one training log, with its spikes and divergence",
        },
    ),
    Group(
        "kernels",
        "Kernels, and the checks themselves",
        {
            "check-gemm": "check your own block-scaled FP8 GEMM",
            "check-linear": "check your own FP8 linear layer",
            "check-attention": "check your own FP8 attention, forward and backward",
            "check-experts": "check and time your own expert-parallel dispatch, grouped GEMM and combine",
            "replay": "run a saved failing case again",
            "selftest": "inject known faults and show which check catches each",
        },
    ),
    Group(
        "deployment",
        "Speed, capacity and serving",
        {
            "bench": "measure FP8 kernels and whole steps on this GPU",
            "plan": "project a run's step time, memory and GPU-hours from the benchmarks",
            "port": "write a safetensors checkpoint in FP8 for serving, as OCP (NVIDIA) or FNUZ (AMD MI300)",
        },
    ),
)
COMMANDS = {name: group for group in GROUPS for name in group.commands}
