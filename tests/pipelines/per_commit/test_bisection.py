"""The search, on real repositories and with verdicts that the test makes up."""

import random

import pytest

from fp8gate.pipelines.per_commit import bisection
from fp8gate.pipelines.per_commit.bisection import Check
from fp8gate.pipelines.runtime import git
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status

CONFORMANCE = Check("conformance", "blockwise")


def verdict(status, subject="blockwise"):
    errors, extra = ["does not import"] * (status == "error"), {"config": {"recipes": ["delayed", "blockwise"]}}
    return Report([] if errors else [Finding("s", "layers", subject, Status(status), "wrong")], errors, extra)


def grow(project, parents):
    """One commit for each list of parents' indices."""
    project.commit("0")
    made = []
    for index, own in enumerate(parents):
        flags = [word for parent in own for word in ("-p", made[parent])]
        made.append(project.git("commit-tree", *flags, "-m", f"-=<b>{index}", "HEAD^{tree}"))
    return made


@pytest.fixture(scope="module")
def line(new_project):
    project = new_project()
    return project.repo, grow(project, [[], *([index] for index in range(8))])


@pytest.mark.parametrize("first", range(1, 9))
def test_each_of_eight_commits_is_found_in_three_flows(line, first):
    (repo, made), asked = line, []

    def judge(commit, check):
        asked.append(commit)
        return verdict("fail" if made.index(commit) >= first else "pass")

    assert bisection.search(repo, made[0], made[-1], verdict("fail"), CONFORMANCE, judge)[0] == [made[first]]
    assert len(asked) == 3


@pytest.mark.parametrize("seed", range(5))
def test_a_fault_is_found_among_merges(new_project, seed):
    chance, project = random.Random(seed), new_project()
    made = grow(project, [[], *(sorted({index, chance.randint(0, index)}) for index in range(12))])
    culprit = chance.choice(made[1:])

    def judge(commit, check):
        return verdict("fail" if git.is_ancestor(project.repo, culprit, commit) else "pass")

    assert bisection.search(project.repo, made[0], made[-1], verdict("fail"), CONFORMANCE, judge)[0] == [culprit]


@pytest.mark.parametrize("unjudged", ["error", "inconclusive"])
@pytest.mark.parametrize(("at", "suspects", "status"), [(4, [6], "fail"), (5, [6, 5], "inconclusive")])
def test_a_commit_without_a_verdict_is_neither_good_nor_bad(line, unjudged, at, suspects, status):
    repo, made = line

    def judge(commit, check):
        return verdict(unjudged if commit == made[at] else "fail" if made.index(commit) >= 6 else "pass")

    found, failure = bisection.search(repo, made[0], made[-1], verdict("fail"), CONFORMANCE, judge)
    assert found == [made[index] for index in suspects]
    assert bisection.conclusion(repo, found, failure, CONFORMANCE).status == status


def test_the_cheapest_failing_check_is_narrowed_to_one_recipe():
    checks, asked = [Check("conformance"), Check("convergence"), Check("stability")], []

    def judge(commit, check):
        asked.append((commit, check.stage))
        return verdict("pass" if commit == "good" or check.stage == "conformance" else "fail")

    assert bisection.cheapest_failing("good", "bad", checks, judge)[0] == Check("convergence", "blockwise")
    assert asked == [("bad", "conformance"), ("good", "convergence"), ("bad", "convergence")]
    assert bisection.cheapest_failing("good", "bad", checks[:1], judge) is None
    with pytest.raises(CannotJudge, match="does not import"):
        bisection.cheapest_failing("good", "bad", checks, lambda commit, check: verdict("error"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bisect", "HEAD", "HEAD~"], "name the good commit first"),
        (["bisect", "HEAD", "HEAD"], "the same files"),
        (["bisect", "HEAD~", "nowhere"], "no commit 'nowhere'"),
        (["bisect", "HEAD~", "HEAD", "blockwise"], "KEY=VALUE"),
        (["serve", "--branch=--all"], "no commit '--all'"),
        (["serve", "--branch=HEAD~"], "not a branch"),
        (["serve", "--gpus=0,1", "--gpus=1"], "GPU 1 twice"),
        (["serve", "--interval=nan"], "--interval"),
        (["serve", "--name=../x"], "--name"),
        (["serve", "profile=comit"], "unknown profile"),
        (["serve", "--config=absent.yaml"], "cannot read"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(new_project, capsys, arguments, cause):
    project = new_project()
    project.commit("one")
    project.commit("two")
    assert project.main(*arguments) == 2
    assert cause in capsys.readouterr().err
