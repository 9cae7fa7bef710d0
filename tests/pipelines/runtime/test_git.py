import pytest

from fp8gate.pipelines.runtime import git
from fp8gate.validation.errors import CannotJudge


@pytest.mark.parametrize("name", ["--output=x", "=1+1", '<b>"it\'s"</b>', "$(id)`id`"])
def test_a_branchs_name_and_a_commits_subject_stay_text(new_project, name):
    project = new_project()
    commit = project.commit("one", message=name)
    project.git("update-ref", f"refs/heads/{name}", commit)
    project.commit("two")
    revision = git.resolve(project.repo, name)
    assert (revision.commit, revision.branch, revision.subject) == (commit, name, name)
    assert project.git("status", "--porcelain") == ""


def test_a_checkout_holds_each_submodule_as_the_commit_has_it(new_project):
    project, library = new_project(), new_project()
    library.commit(kernel="old")
    project.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", str(library.repo), "third party/library")
    old = git.resolve(project.repo, project.commit("one"))
    (project.repo / "third party/library/kernel").write_text("edited")
    with git.checkout(project.repo, old) as folder:
        assert (folder / "third party/library/kernel").read_text() == "old"
    assert not folder.exists()
    project.git("update-index", "--cacheinfo", f"160000,{library.commit(kernel='new')},third party/library")
    project.git("commit", "-q", "-m", "a commit that was not fetched")
    with (
        pytest.raises(CannotJudge, match="git fetch"),
        git.checkout(project.repo, git.resolve(project.repo, "HEAD")),
    ):
        pass


def test_a_checkout_in_use_is_not_swept_up(new_project):
    project = new_project()
    revision = git.resolve(project.repo, project.commit("one"))
    with git.checkout(project.repo, revision) as first, git.checkout(project.repo, revision):
        assert (first / "fp8gate.yaml").read_text() == "one"
