"""The reductions inside Transformer Engine's tensor-parallel modules, which Megatron's layers are.

This has run on stand-ins for those modules only.
"""

from typing import Any

from torch import Tensor, distributed

from fp8gate.stages.training.probes.autograd_graph import GradientDestination, ModuleCall, on_input_gradient
from fp8gate.stages.training.probes.ranks.agreement import SUMS, require_sum
from fp8gate.stages.training.probes.taps.tap import Step
from fp8gate.stages.training.probes.tensors import Unprobed, by_token, is_plain, tensors_in


class TeSums:
    """For one step. A row-parallel module sums its fprop over the ranks, a column-parallel one its dgrad."""

    def __init__(self, step: Step, name: str, module: Any, kind: str) -> None:
        self.step, self.name, self.module = step, name, module
        mode, split = getattr(module, "parallel_mode", None), getattr(module, "tp_size", 1) > 1
        both = kind == "LayerNormMLP" and getattr(module, "set_parallel_mode", False)
        self._reduced = {"fprop": split and (mode == "row" or both), "dgrad": split and (mode == "column" or both)}
        if self._reduced["dgrad"] and kind != "Linear":
            self._reduced["dgrad"] = False
            step.ledger.doubts[SUMS][f"{name} dgrad"] = "its sum stays inside the fused norm"
        self._partials: dict[str, Tensor] = {}

    def see(self, gemm: str, result: Tensor) -> None:
        """Right after a GEMM, since the reduction may overwrite its result."""
        if self._reduced.get(gemm):
            self._partials[gemm] = by_token(result).clone()

    def leave(self, call: ModuleCall) -> None:
        x, y = next(tensors_in((call.args, call.kwargs)), None), next(tensors_in(call.output), None)
        self._require_sum("fprop", y, adds_bias=getattr(self.module, "gemm_bias_unfused_add", False))
        if self._reduced["dgrad"] and x is not None and x.requires_grad:
            hook = self.step.guarded(self.name, lambda gradient: self._require_sum("dgrad", gradient))
            on_input_gradient(GradientDestination.of(x), call.nodes, hook)

    def _require_sum(self, gemm: str, reduced: Tensor | None, *, adds_bias: bool = False) -> None:
        if (partial := self._partials.pop(gemm, None)) is None or reduced is None:
            return
        try:
            if adds_bias or not is_plain(reduced):
                raise Unprobed(f"its {gemm} is summed over the ranks, but then gets a bias or a cast")
            ranks = distributed.get_process_group_ranks(self.module.tp_group)
            require_sum(self.step.peers, self.name, gemm, partial, by_token(reduced), ranks)
        except Unprobed as why:
            self.step.ledger.not_judged(self.name, str(why))
