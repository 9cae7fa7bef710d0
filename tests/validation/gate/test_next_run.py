from dataclasses import replace

import pytest

from fp8gate.validation.gate.evidence import Evidence
from fp8gate.validation.gate.next_run import overrides_for
from fp8gate.validation.gate.policy import Policy

USUAL = Policy(profile="commit", largest_margin=0.5)
DOUBT = "tensorwise: the whole runs' mean is over the margin, so the forks cannot decide: use parity.design=whole"


@pytest.mark.parametrize(
    ("reason", "asked", "designs"),
    [(DOUBT, None, ["whole"]), (DOUBT, "forks", ["forks"]), ("tensorwise: 9 seeds have even odds", None, [])],
)
def test_after_forks_that_cannot_decide_the_gate_asks_for_whole_runs(reason, asked, designs):
    flow = Evidence(
        profile="commit", dirty=False, verdict="inconclusive", stages={"convergence": "inconclusive"}, reason=reason
    )
    overrides = overrides_for(replace(USUAL, design=asked), USUAL, [flow])
    assert [each.removeprefix("parity.design=") for each in overrides if "design" in each] == designs


def test_the_doubt_outlasts_whole_runs_that_need_more_seeds():
    open_flow = Evidence(profile="commit", dirty=False, verdict="inconclusive", stages={"convergence": "inconclusive"})
    flows = [replace(open_flow, seeds=[0, 1, 2]), replace(open_flow, forks=[0.1, 0.2, 0.6], reason=DOUBT)]
    assert {"parity.design=whole", "parity.seeds=[3,4,5]"} <= {*overrides_for(USUAL, USUAL, flows)}


@pytest.mark.parametrize(("earlier", "seeds"), [([], []), ([[0, 1, 2]], ["parity.seeds=[3,4,5]"])])
def test_a_flow_that_crashed_is_asked_for_again(earlier, seeds):
    open_flow = Evidence(profile="commit", dirty=False, verdict="inconclusive", stages={"convergence": "inconclusive"})
    crashed = replace(open_flow, verdict="error", seeds=list(range(3 + 3 * len(earlier))))
    flows = [crashed, *(replace(open_flow, seeds=each) for each in earlier)]
    assert [each for each in overrides_for(USUAL, USUAL, flows) if "seeds" in each] == seeds
