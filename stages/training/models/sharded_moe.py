"""A mixture of experts of which each rank holds a share."""

from torch import Tensor, distributed, nn

from fp8gate.kernels.expert_mlp import SwigluExperts
from fp8gate.kernels.expert_parallel import ShardedExperts
from fp8gate.kernels.grouped import Experts
from fp8gate.stages.training.models.moe import Mixture, RouterChoice, imbalance_of


class ShardedMixture(Mixture):
    """Takes over the router and this rank's experts, which keep their names. All ranks call it together.

    Tokens travel unquantised, so an expert casts the very rows that it would be given on one rank.
    """

    def __init__(self, whole: Mixture) -> None:
        nn.Module.__init__(self)
        count = len(whole.down) // distributed.get_world_size()
        own = range(distributed.get_rank() * count, (distributed.get_rank() + 1) * count)
        self.router, self.gate_up, self.down = whole.router, _share(whole.gate_up, own), _share(whole.down, own)
        # Kept out of the model's tree, where each weight would otherwise stand twice.
        self._exchange = [ShardedExperts(SwigluExperts(self.gate_up, self.down), None)]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        choice: RouterChoice = self.router(x)
        y = self._exchange[0](*(each.flatten(0, 1) for each in (x, choice.chosen, choice.gates)))
        return y.view_as(x), imbalance_of(choice)


def _share(experts: Experts, numbers: range) -> Experts:
    share = Experts()
    for number in numbers:
        share.add_module(str(number), experts[number])
    return share
