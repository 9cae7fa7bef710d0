"""Putting an implementation through the cases, on ranks that have started."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from fp8gate.stages.conformance.alone.layer_runner import activation_dtype
from fp8gate.stages.conformance.alone.subjects import Subject
from fp8gate.stages.conformance.case_results import CRASH, CaseResult, as_report, failure, guarded, summarise
from fp8gate.stages.conformance.sharded.cases import Batch, Case, Layer, batch_of, cases, weight_of
from fp8gate.stages.conformance.sharded.reference import Reference
from fp8gate.stages.conformance.sharded.shards import Implementation, Shard
from fp8gate.stages.training.engines.rank_group import Ranks
from fp8gate.stages.training.engines.rank_process import beat
from fp8gate.validation.errors import CannotJudge, explain
from fp8gate.validation.findings import Report, Status

FORWARD_CLAIMS = {
    "combined": "Each token's result is within its bound of one rank's, element by element",
    "non-finite": "A NaN stays visible",
    "inputs": "Inputs are left unchanged",
}
BACKWARD_CLAIMS = {
    "dgrad": "Each token's gradient is within its bound",
    "wgrad": "Each expert's gradient sums the tokens of all ranks, and is zero without any",
    "gates": "The gates' gradient is within its bound",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class ShardedCheck:
    implementation: Implementation
    subject: Subject
    layer: Layer
    seed: int = 0
    backward: bool = True


def check_sharded(ranks: Ranks, job: ShardedCheck) -> Report:
    outcomes: list[CaseResult] = []
    for case in cases(job.layer, job.subject.multiple, backward=job.backward):
        try:
            by_rank = ranks.call(_on_rank, job, case)
        except CannotJudge as error:
            outcomes.append(CaseResult(CRASH, case.name, Status.INCONCLUSIVE, str(error)))
            break
        outcomes += guarded(_of_all_ranks(by_rank), case.name, case.need)
    claims = FORWARD_CLAIMS | (BACKWARD_CLAIMS if job.backward else {})
    return as_report(summarise(job.subject.recipe.name, claims, outcomes))


def _of_all_ranks(by_rank: list[list[CaseResult] | NotImplementedError]) -> Iterator[list[CaseResult]]:
    yield [outcome for each in by_rank if isinstance(each, list) for outcome in each]
    for each in by_rank:
        if isinstance(each, NotImplementedError):
            raise each


def _on_rank(job: ShardedCheck, case: Case) -> list[CaseResult] | NotImplementedError:
    rank, recipe = distributed.get_rank(), job.subject.recipe
    batch = batch_of(case, job.layer, recipe, job.seed)
    weight = functools.partial(weight_of, case, job.layer, recipe, job.seed)
    own_weights = torch.stack([weight(expert) for expert in job.layer.held_by(rank)]).to(job.subject.device)
    reference = Reference(job.subject, job.layer, case, batch, weight, rank)
    outcomes: list[CaseResult] = []
    try:
        shard = job.implementation(job.subject, own_weights)
        # A rank that has seen a failure goes on calling, or the others would wait for it.
        for _ in range(case.calls):
            results, changed = _call(job, shard, case, batch, rank)
            if not torch.equal(torch.stack(list(shard.weights)).view_as(own_weights), own_weights):
                changed.append("weights")
            if not failure(outcomes):
                message = f'Rank {rank} wrote to its {" and ".join(changed)} in "{case.name}"'
                inputs = (
                    CaseResult("inputs", case.name, Status.FAIL, message)
                    if changed
                    else CaseResult("inputs", case.name)
                )
                outcomes += [inputs, *reference.judge(results)]
            beat()
    except NotImplementedError as declined:
        return outcomes if failure(outcomes) else NotImplementedError(str(declined))
    except CannotJudge:
        raise
    except (Exception, SystemExit) as error:
        raise CannotJudge(explain(error)) from error
    return outcomes


def _call(job: ShardedCheck, shard: Shard, case: Case, batch: Batch, rank: int) -> tuple[dict[str, Any], list[str]]:
    """The results by check, and the inputs that were written to."""
    device, first = job.subject.device, sum(case.tokens[:rank])
    x, chosen, gates, dy = (each[first : first + case.tokens[rank]].to(device) for each in vars(batch).values())
    originals = {"tokens": x.to(activation_dtype(device)), "choices": chosen, "gates": gates}
    x, chosen, gates = handed = [each.clone() for each in originals.values()]
    training = job.backward and case.mode != "inference"
    with torch.set_grad_enabled(training):
        y = shard(x.requires_grad_(training), chosen, gates.requires_grad_(training))
    results = {"combined": y.detach().clone() if isinstance(y, Tensor) else y}
    if case.mode == "backward":
        if isinstance(y, Tensor) and not y.requires_grad:
            raise NotImplementedError("the result has no gradient; declare that with --forward-only")
        if isinstance(y, Tensor) and y.shape == dy.shape:
            y.backward(dy.to(y.dtype, copy=True))
        # Autograd may leave out the gradient of nothing.
        dx, dgates = (each.grad if len(each) else torch.zeros_like(each) for each in (x, gates))
        results |= {"dgrad": dx, "gates": dgates, "wgrad": shard.take_gradients()}
    kept = (
        torch.allclose(now, before, 0, 0, equal_nan=True)
        for now, before in zip(handed, originals.values(), strict=True)
    )
    return results, [name for name, same in zip(originals, kept, strict=True) if not same]
