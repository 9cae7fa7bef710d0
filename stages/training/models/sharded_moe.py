"""A mixture of experts of which each rank holds a share."""

from torch import Tensor, distributed, nn
from torch.nn import functional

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
        self._exchange = [ShardedExperts(_SwiGlus(self.gate_up, self.down), None, count=count)]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        choice: RouterChoice = self.router(x)
        y = self._exchange[0](*(each.flatten(0, 1) for each in (x, choice.chosen, choice.gates)))
        return y.view_as(x), imbalance_of(choice)


class _SwiGlus(nn.Module):
    def __init__(self, gate_up: Experts, down: Experts) -> None:
        super().__init__()
        self.gate_up, self.down = gate_up, down

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        gate, up = self.gate_up(rows, offsets).chunk(2, dim=-1)
        results: Tensor = self.down(functional.silu(gate) * up, offsets)
        return results


def _share(experts: Experts, numbers: range) -> Experts:
    share = Experts()
    for number in numbers:
        share.add_module(str(number), experts[number])
    return share
