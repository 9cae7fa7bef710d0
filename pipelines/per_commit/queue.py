"""Which commits `fp8gate serve` is to judge: the branch that it watches, and the requests that are superseded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

from fp8gate.pipelines.runtime import git
from fp8gate.pipelines.runtime.git import Revision
from fp8gate.validation.errors import CannotJudge


class Branch:
    """A local branch is only read. A remote one, such as origin/main, is fetched."""

    def __init__(self, repo: Path, name: str | None) -> None:
        found = git.resolve(repo, "HEAD" if name is None else name).branch
        if found is None:
            raise CannotJudge(f"{'HEAD' if name is None else name} is not a branch; name one with --branch")
        self.repo, self.name = repo, found
        self.remote = git.remote_of(repo, found)

    def head(self) -> Revision:
        if self.remote:
            git.fetch(self.repo, self.remote)
        return git.resolve(self.repo, self.name)

    def resolve(self, name: str) -> Revision:
        """A request can come before its commit has been fetched."""
        try:
            return git.resolve(self.repo, name or self.name)
        except CannotJudge:
            if not self.remote:
                raise
        git.fetch(self.repo, self.remote)
        return git.resolve(self.repo, name or self.name)


@dataclass(frozen=True)
class Queued:
    flow_run: UUID
    kind: str
    commit: str
    watched: bool
    """Whether the watcher asked for it, and not a person or an event."""


def superseded(queue: Sequence[Queued], repo: Path) -> dict[Queued, Queued]:
    """Each request that need not run, with the later one that takes its place. `queue` comes oldest first.

    So an old commit that is asked for after a newer one does run, and so does every nightly and release.
    """

    def replaces(later: Queued, earlier: Queued) -> bool:
        # After a forced push, the earlier head is no ancestor of the later one.
        return (later.watched and earlier.watched) or git.is_ancestor(repo, earlier.commit, later.commit)

    own = [each for each in queue if each.kind == "commit"]
    found = {one: next((later for later in own[:at:-1] if replaces(later, one)), None) for at, one in enumerate(own)}
    return {earlier: later for earlier, later in found.items() if later}
