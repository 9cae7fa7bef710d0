"""What is being judged: a commit, or a working tree."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from fp8gate.pipelines.runtime.home import home
from fp8gate.validation.credentials import redact
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import is_report

OUTPUT_SUFFIXES = (".pyc", ".log")
LOCATING_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
"""A git hook sets these, and they would override the repository that is asked for."""
FETCH_SECONDS = 300
SUBMODULE_MODE = "160000"
FILE_MODES = ("100644", "100755")
CHECKOUT_PREFIX = "fp8gate-checkout-"


@dataclass(frozen=True)
class Revision:
    """Outside a repository, or before its first commit, there is no commit and no tree."""

    commit: str | None = None
    tree: str | None = None
    changed: tuple[str, ...] = ()
    """The paths that make a working tree differ from the commit."""
    subject: str = ""
    branch: str | None = None
    """If the commit was named by one."""
    folder: str = "."
    """The one that is asked about, from the repository's root."""

    @property
    def dirty(self) -> bool:
        return bool(self.changed)

    def __str__(self) -> str:
        if not self.commit:
            return "no commit"
        return f"commit {self.commit[:10]}" + (f" with uncommitted changes ({self.changed[0]})" if self.dirty else "")


@dataclass(frozen=True)
class Listing:
    """A working tree's paths, from its root. A submodule, or a folder that is ignored whole, is one path."""

    tracked: list[str]
    untracked: list[str]
    ignored: list[str]


def resolve(repo: Path, name: str) -> Revision:
    """A commit, whatever the working tree holds."""
    _git(repo, "rev-parse", "--git-dir")
    try:
        commit = _git(repo, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    except CannotJudge:
        raise CannotJudge(f"{repo.resolve()} has no commit {name!r}") from None
    subject = _git(repo, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")
    tree, folder = _git(repo, "rev-parse", f"{commit}^{{tree}}"), _git(repo, "rev-parse", "--show-prefix")
    return Revision(commit, tree, subject=subject, branch=_branch(repo, name), folder=folder.rstrip("/") or ".")


def is_ancestor(repo: Path, older: str, newer: str) -> bool:
    """A commit is its own ancestor. False if the repository lacks either."""
    try:
        _git(repo, "merge-base", "--is-ancestor", "--end-of-options", older, newer)
    except CannotJudge:
        return False
    return True


def ancestors(repo: Path, commit: str, limit: int) -> list[Revision]:
    """Nearest first, without the commit itself."""
    listing = _git(repo, "rev-list", "--topo-order", "--format=%T", f"--max-count={limit + 1}", commit, "--")
    # Each is "commit ID", and then its tree.
    words = listing.split()
    return [Revision(*each) for each in zip(words[1::3], words[2::3], strict=True)][1:]


def midpoints(repo: Path, goods: Sequence[str], bad: str) -> list[str]:
    """The commits that may be the first bad one, the one that best halves them first."""
    listing = _git(repo, "rev-list", "--bisect-all", bad, "--not", *goods, "--")
    return [line.split()[0] for line in listing.splitlines()]


def remote_of(repo: Path, branch: str) -> str | None:
    """The remote that a name such as origin/main belongs to."""
    return next((remote for remote in _git(repo, "remote").splitlines() if branch.startswith(f"{remote}/")), None)


def fetch(repo: Path, remote: str) -> None:
    """Its branches, and the tags on them."""
    _git(repo, "fetch", "--quiet", "--end-of-options", remote, timeout=FETCH_SECONDS)


def top_of(repo: Path) -> Path | None:
    """The root of the working tree; a bare repository has none."""
    if _git(repo, "rev-parse", "--is-inside-work-tree") != "true":
        return None
    return Path(_git(repo, "rev-parse", "--show-toplevel")).resolve()


def working_tree(repo: Path) -> Revision:
    try:
        head = resolve(repo, "HEAD")
    except CannotJudge:
        return Revision()
    top = top_of(repo)
    if top is None:
        return Revision()
    flags = ("--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=none")
    entries = [(entry[:2], entry[3:]) for entry in _paths(repo, "--no-optional-locks", "status", *flags)]
    changed = [path for state, path in entries if state != "??" or not is_output(top / path)]
    if head.folder != "." and not _paths(repo, "ls-files", "-z"):
        changed.append(head.folder)
    return replace(head, changed=(*changed, *_hidden_edits(top)))


def _hidden_edits(top: Path) -> Iterator[str]:
    """`git status` passes over the files that are marked assume-unchanged or skip-worktree."""
    for entry in _paths(top, "ls-files", "-z", "-v", "--stage"):
        about, _, path = entry.partition("\t")
        mark, mode, blob, _ = about.split()
        hidden = mark != "H" and mode in FILE_MODES and (top / path).is_file()
        if hidden and _git(top, "hash-object", "--", path) != blob:
            yield path


def root_of(folder: Path) -> Path | None:
    """The root of the working tree around a folder, if there is one."""
    try:
        return top_of(folder)
    except CannotJudge:
        return None


def listing(top: Path) -> Listing:
    others = ("ls-files", "-z", "--others", "--exclude-standard")
    ignored = _paths(top, *others, "--ignored", "--directory")
    return Listing(_paths(top, "ls-files", "-z"), _paths(top, *others), ignored)


@contextmanager
def checkout(repo: Path, revision: Revision) -> Iterator[Path]:
    """The commit's files in a temporary folder, at the place of `repo` within them. `repo` is only read."""
    _sweep_checkouts()
    with tempfile.TemporaryDirectory(prefix=CHECKOUT_PREFIX) as folder, FileLock(Path(folder, "lock")):
        tree = Path(folder, "tree")
        _clone(repo, str(revision.commit), tree)
        yield tree / _git(repo, "rev-parse", "--show-prefix")


def _clone(repo: Path, commit: str, tree: Path) -> None:
    """With the submodules that `repo` has checked out, each at the commit that `commit` names. Nothing is fetched."""
    source, top = _git(repo, "rev-parse", "--path-format=absolute", "--git-common-dir"), top_of(repo)
    _git(repo, "clone", "--quiet", "--shared", "--no-checkout", "--", source, str(tree))
    _git(tree, "checkout", "--quiet", "--detach", commit)
    for entry in _git(tree, "ls-files", "--stage", "-z").split("\0"):
        about, _, path = entry.partition("\t")
        if about.startswith(SUBMODULE_MODE) and top and (top / path / ".git").exists():
            pinned = about.split()[1]
            if not is_ancestor(top / path, pinned, pinned):
                raise CannotJudge(f"the submodule in {top / path} lacks commit {pinned[:10]}; run `git fetch` there")
            _clone(top / path, pinned, tree / path)


def _sweep_checkouts() -> None:
    """Those of flows that were killed. A living flow takes its lock before it makes its tree."""
    for tree in Path(tempfile.gettempdir()).glob(f"{CHECKOUT_PREFIX}*/tree"):
        with suppress(OSError):
            if tree.parent.lstat().st_uid == os.getuid():
                with FileLock(tree.with_name("lock"), blocking=False):
                    shutil.rmtree(tree.parent)


def _branch(repo: Path, name: str) -> str | None:
    try:
        reference = _git(repo, "rev-parse", "--verify", "--quiet", "--symbolic-full-name", "--end-of-options", name)
    except CannotJudge:
        return None
    return reference.split("/", 2)[2] if reference.startswith(("refs/heads/", "refs/remotes/")) else None


def is_output(untracked: Path) -> bool:
    """Whether an untracked file is one that runs leave behind and never read."""
    return _in_home(untracked) or untracked.suffix in OUTPUT_SUFFIXES or is_report(untracked)


def _in_home(file: Path) -> bool:
    """A project that lies in the home, as under a shared scratch folder, is not fp8gate's output."""
    own = home()
    if not file.is_relative_to(own) or Path.cwd().is_relative_to(own):
        return False
    return not any((folder / ".git").exists() for folder in file.parents if folder.is_relative_to(own))


def _paths(repo: Path, *arguments: str) -> list[str]:
    return [entry.rstrip("/") for entry in _git(repo, *arguments).split("\0") if entry]


def _git(repo: Path, *arguments: str, timeout: float | None = None) -> str:
    environment = {key: value for key, value in os.environ.items() if key not in LOCATING_VARIABLES}
    environment["GIT_TERMINAL_PROMPT"] = "0"
    command = ["git", "-C", str(repo), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, env=environment, check=False, timeout=timeout)
    except FileNotFoundError as error:
        raise CannotJudge("git is not installed") from error
    except subprocess.TimeoutExpired as error:
        raise CannotJudge(f"git {arguments[0]}, in {repo.resolve()}, took over {timeout:g} s") from error
    except ValueError as error:
        raise CannotJudge(f"git takes no such name: {error}") from error
    if done.returncode:
        cause = redact(os.fsdecode(done.stderr).strip().removeprefix("fatal: "))
        raise CannotJudge(f"git, in {repo.resolve()}: {cause}")
    return os.fsdecode(done.stdout).removesuffix("\n")
