"""Whether a flow's libraries are the ones that the gate asks about."""

from collections.abc import Mapping
from importlib import metadata

from fp8gate.validation.gate.evidence import Evidence

NOT_LIBRARIES = ("fp8gate", "python", "cuda")
"""Recorded among a flow's versions, and compared only if a policy pins them."""
RUNS_ON = {"te": "transformer_engine", "torchao": "torchao", "deepspeed": "deepspeed"}
"""By backend or engine."""


def installed(flows: Mapping[str, Evidence]) -> dict[str, str]:
    """The versions on this machine of the libraries that these flows name."""
    found = {}
    for name in {name for flow in flows.values() for name in flow.versions} - set(NOT_LIBRARIES):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def computed_with(flow: Evidence) -> set[str]:
    """The libraries that did the flow's arithmetic, as opposed to lying beside it."""
    users = (*(each for backend in flow.backends.values() for each in backend.split("+")), flow.engine)
    return {"torch", *(RUNS_ON[each] for each in users if each in RUNS_ON)} & set(flow.versions)


def changed(flow: Evidence, wanted: Mapping[str, str]) -> dict[str, str]:
    """By library, how the flow's version differs from the wanted one."""
    return {
        name: f"its {name} is {version}, not {wanted[name]}"
        for name, version in flow.versions.items()
        if name in wanted and _release(name, version) != _release(name, wanted[name])
    }


def _release(name: str, version: str) -> str:
    """torch's label, as in 2.13.0+cpu, names the device. Other libraries' labels name a commit."""
    release, _, label = version.partition("+")
    return release if name == "torch" and label.startswith(("cpu", "cu", "rocm")) else version
