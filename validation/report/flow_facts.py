"""What a flow's report says besides its findings."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self, TypedDict

from fp8gate.validation.findings import Report


class ArmEntry(TypedDict):
    """An arm's request, with where it is kept."""

    precision: str
    seed: int
    steps: int
    variant: str
    folder: str
    reused: bool


@dataclass(frozen=True, kw_only=True)
class FlowFacts:
    """Each field is a top-level key of the JSON report. The report of a flow that never began has none of them."""

    profile: str = ""
    commit: str | None = None
    tree: str | None = None
    dirty: bool = False
    commit_subject: str = ""
    branch: str | None = None
    folder: str | None = None
    """The one that was judged, from the repository's root."""
    config_file: str | None = None
    model: str | None = None
    """In words."""
    mlflow_run: str = ""
    no_evidence: bool = False
    """Whether it was only tried, so that the gate does not count it."""
    config: dict[str, Any] = field(default_factory=dict)
    """The settings, as the release that ran the flow had them."""
    setup: dict[str, Any] = field(default_factory=dict)
    """What the engine found on the machine."""
    arms: list[ArmEntry] = field(default_factory=list)
    command: str | None = None
    """The shell line that runs the flow again."""
    reused: list[str] = field(default_factory=list)
    """The jobs whose findings are an earlier flow's."""
    workload: str | None = None
    layer_errors: dict[str, Any] = field(default_factory=dict)
    error_ranges: dict[str, Any] = field(default_factory=dict)
    """By recipe and GEMM, the least and the largest error over the seeds. A later commit's flow compares with them."""
    reports: str | None = None
    """The folder with the HTML, Markdown and JUnit reports."""
    repeated: bool = False
    """Whether the whole verdict is an earlier flow's."""

    @classmethod
    def of(cls, report: Report) -> Self:
        return cls(**{each.name: value for each in fields(cls) if (value := report.extra.get(each.name)) is not None})

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in ("reports", "repeated")}

    @property
    def stages(self) -> list[str]:
        return list(self.config.get("stages", ()))

    @property
    def recipes(self) -> list[str]:
        return list(self.config.get("recipes", ()))

    @property
    def margin(self) -> float | None:
        margin: float | None = self.config.get("parity", {}).get("margin")
        return margin

    @property
    def steps(self) -> int | None:
        steps: int | None = self.config.get("train", {}).get("steps")
        return steps

    @property
    def emulated(self) -> list[str]:
        """The recipes that ran without FP8 hardware."""
        return list(self.setup.get("emulated", ()))
