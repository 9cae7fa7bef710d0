"""A linear layer whose weight is a DTensor: column- or row-parallel, or gathered by FSDP2.

Each rank's three GEMMs are held to the oracle on its own shards. The oracle's scales need the amaxes of the other
shards, so samples of the operands are kept and judged once the ranks have compared their records.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8gate.kernels.accumulators import Accumulation
from fp8gate.kernels.blocks import amax, block_amax
from fp8gate.kernels.quantise import Quantised, quantise
from fp8gate.kernels.scales import scale_for
from fp8gate.stages.training.probes.autograd_graph import (
    GradientDestination,
    ModuleCall,
    next_node_number,
    nodes_since,
    on_input_gradient,
)
from fp8gate.stages.training.probes.gemm_check import Operand, compare, losses_of, rows_of
from fp8gate.stages.training.probes.ranks.agreement import SCALES, require_one_scale, require_same_copy, require_sum
from fp8gate.stages.training.probes.ranks.early_casts import EarlyCasts
from fp8gate.stages.training.probes.ranks.meshes import (
    COLUMNS,
    PARTIAL,
    ROWS,
    WHOLE,
    Local,
    arrived,
    gathered_axes,
    ranks_along,
)
from fp8gate.stages.training.probes.ranks.shard_gradients import ShardGradient, has_no_replica
from fp8gate.stages.training.probes.taps import declared_recipe
from fp8gate.stages.training.probes.taps.linear_tap import LinearTap
from fp8gate.stages.training.probes.taps.tap import EagerHook, Step
from fp8gate.stages.training.probes.taps.weight_checks import opened
from fp8gate.stages.training.probes.tensors import Unprobed, all_finite, is_sharded, spread, tensors_in

SIDE = 32
"""Rows of each operand that are kept."""
CALLS = 4
"""Of a layer in one step that are judged, and as many again of its recomputed ones."""
PRODUCTS = {(WHOLE, WHOLE): WHOLE, (ROWS, WHOLE): ROWS, (WHOLE, ROWS): COLUMNS, (COLUMNS, COLUMNS): PARTIAL}
"""Along one axis of the mesh, how `a @ b.T` lies, given how `a` and `b` do. For any others DTensor moves data first."""

Cast = Callable[[bool], Operand]
"""Gives an operand's sample as the oracle casts it: with the amax of all its shards, or if False of this one."""


class ParallelTap(LinearTap):
    def __init__(self, step: Step, name: str, layer: nn.Module, casts: EarlyCasts, hooks: ExitStack) -> None:
        super().__init__(step, name, layer)
        self._casts, self._judged = casts, {False: 0, True: 0}
        self._outer: tuple[int, GradientDestination] | None = None
        """Autograd's counter, and the input, before a parallel style's hooks changed it."""
        self._partial: Local | None = None
        before, after = (EagerHook(step.guarded(name, hook)) for hook in (self._before_hooks, self._after_hooks))
        hooks.enter_context(layer.register_forward_pre_hook(before, prepend=True))
        hooks.enter_context(layer.register_forward_hook(after))
        self._hooks = hooks
        self._gradient: ShardGradient | None = None

    def enter(self, call: ModuleCall) -> None:
        weight = self.layer.weight
        trained: Any = self.ledger.weights.trained.get(f"{self.name}.weight")
        if not is_sharded(weight):
            super().enter(call)
        elif not self._gradient and trained is weight and weight.requires_grad and has_no_replica(weight):
            self._gradient = ShardGradient(self.step.peers, f"{self.name}.weight", weight, self._hooks)
        if not any(self._judged.values()) and self.calls <= 1:
            self._check_gathered(trained, weight)

    def leave(self, call: ModuleCall) -> None:
        if not is_sharded(self.layer.weight):
            return super().leave(call)
        was_refused, self.refused = self.refused, True
        given, recomputed = next(tensors_in((call.args, call.kwargs))), self.step.in_backward()
        x, weight, y = Local.of(given), Local.of(self.layer.weight), Local.of(call.output)
        if not any(self._judged.values()):
            self._declare(x.values.device)
        self.ledger.flops[self.name] += 0 if recomputed else 2 * x.values.numel() * len(weight.values)
        self._judged[recomputed] += 1
        if self._judged[recomputed] <= CALLS and x.values.numel():
            self._call(call, given, x, weight, y)
        self.refused = was_refused
        return None

    def close(self) -> None:
        super().close()
        if self._gradient:
            self._gradient.record()

    def _declare(self, device: torch.device) -> None:
        ledger, own = self.ledger, declared_recipe.of_layer(self.layer, device)
        self._declares = own is not None
        if ledger.expects_fp8(self.name, self.layer.weight.shape, own) and ledger.recipe:
            self.by = own or declared_recipe.assumed(ledger.recipe, device)
            if self.by.recipe.history or "dequantised" in (self.by.recipe.dgrad, self.by.recipe.wgrad):
                raise Unprobed(f"a tensor-parallel layer under {self.by.recipe.name}")
        ledger.doubts["gradient_sums"][f"{self.name}.weight"] = "a tensor-parallel weight"

    def _check_gathered(self, trained: Any, weight: Any) -> None:
        if len(axes := gathered_axes(trained, weight)) != 1:
            return
        mesh, local = trained.device_mesh, Local.of(weight) if is_sharded(weight) else None
        values, cast = (local.values, local.cast) if local else opened(weight)
        if cast:
            require_one_scale(self.step.peers, self.name, "weight", cast.descale, ranks_along(mesh, axes))
        if local and trained.placements[axes[0]].dim == 0:
            start = mesh.get_local_rank(axes[0]) * -(-len(values) // mesh.size(axes[0]))
            wrong = self.ledger.weights.misgathered(f"{self.name}.weight", values, cast, start)
            self.ledger.note("masters", self.name, "weight", wrong)

    def _call(self, call: ModuleCall, given: Tensor, x: Local, weight: Local, y: Local) -> None:
        step, name, layer = self.step, self.name, self.layer
        facts = replace(call, args=(), kwargs={}, output=None, nodes=[], kept=None)
        require_same_copy(step.peers, name, "input", x)
        bias = None if layer.bias is None else Local.of(layer.bias).values.flatten()
        self._gemm(facts, "fprop", self._kept("fprop", "input", x), self._kept("fprop", "weight", weight), y, bias)
        self._partial = y if PARTIAL in y.layout else None
        if not (call.recording and call.output.requires_grad):
            return
        kept = {
            "dgrad": self._kept("dgrad", "weight", weight.transposed()),
            "wgrad": self._kept("wgrad", "input", x.transposed()),
        }
        of_dy: dict[str, tuple[tuple[str, ...], Cast]] = {}
        partial: list[Local] = []

        def on_dy(gradients: tuple[Tensor | None, ...]) -> None:
            if gradients[slot] is not None:
                dy = Local.of(gradients[slot])
                require_same_copy(step.peers, name, "gradient", dy)
                of_dy["dgrad"] = self._kept("dgrad", "gradient", dy)
                of_dy["wgrad"] = self._kept("wgrad", "gradient", dy.transposed())

        def on_result(gemm: str, gradient: Tensor | None) -> None:
            if gemm in of_dy and gradient is None:
                self.ledger.note("gradients", name, gemm, "is never computed")
            elif gemm in of_dy:
                self._gemm(facts, gemm, of_dy.pop(gemm), kept[gemm], result := Local.of(gradient), None)
                partial.extend([result] * (gemm == "dgrad" and PARTIAL in result.layout and reduces))
                self.saw_backward = True

        slot = call.output.output_nr
        call.output.grad_fn.register_prehook(self._in_backward(on_dy))
        for gemm, tensor in (("dgrad", given), ("wgrad", layer.weight)):
            receive = self._in_backward(functools.partial(on_result, gemm))
            if not tensor.requires_grad:
                self.ledger.not_due[name].add(gemm)
            elif not on_input_gradient(GradientDestination.of(tensor), call.nodes, receive):
                self.ledger.note("gradients", name, gemm, "is never computed")

        def on_reduced(gradient: Tensor | None) -> None:
            if partial:
                self._require_sum("dgrad", partial.pop(), gradient)

        outer, self._outer = self._outer, None
        reduces = bool(
            outer and on_input_gradient(outer[1], nodes_since(outer[0], [given]), self._in_backward(on_reduced))
        )

    def _in_backward(self, hook: Callable[..., None]) -> Callable[..., None]:
        def refusing(*args: Any) -> None:
            was_refused, self.refused = self.refused, True
            hook(*args)
            self.refused = was_refused

        return self.step.guarded(self.name, refusing)

    def _before_hooks(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        x = next(tensors_in(args), None)
        self._outer = (next_node_number(), GradientDestination.of(x)) if x is not None and x.requires_grad else None

    def _after_hooks(self, _: nn.Module, args: object, output: object) -> None:
        partial, self._partial, self._outer = self._partial, None, None
        if partial:
            was_refused, self.refused = self.refused, True
            self._require_sum("fprop", partial, next(tensors_in(output)))
            self.refused = was_refused

    def _require_sum(self, gemm: str, partial: Local, reduced: Any) -> None:
        """A DTensor that is still partial claims nothing yet, and is reduced when it is used."""
        if reduced is None or (is_sharded(reduced) and any(each.is_partial() for each in reduced.placements)):
            return
        own = arrived(reduced._local_tensor if is_sharded(reduced) else reduced)
        require_sum(
            self.step.peers, self.name, gemm, partial.values.reshape(partial.shape), own, partial.ranks(PARTIAL)
        )

    def _kept(self, gemm: str, role: str, tensor: Local) -> tuple[tuple[str, ...], Cast]:
        """An operand `[rows, K]`: how it lies on the mesh, and its sample."""
        recipe = self.by.recipe.cast(gemm, role) if self.by else None
        rows = spread(len(tensor.values), self.ledger.turn, SIDE)
        source = tensor.values[rows].to("cpu", copy=True)
        if tensor.cast:
            if role != "weight":
                self._casts.claim(self.name, role)
            some = rows_of(tensor.cast, rows)
            given = Operand(
                rows, source, Quantised(some.data.to("cpu", copy=True), some.descale.cpu()) if recipe else None
            )
            return tensor.layout, lambda everywhere: given

        def measured(cast: Quantised | None) -> Operand:
            losses = losses_of(source.float(), cast) if cast else {}
            self.ledger.measure(self.name, {f"{role}/{loss}": float(share) for loss, share in losses.items()})
            return Operand(rows, source, cast)

        if recipe is None or (recipe.block_k and recipe.block(role)[0] == 1):
            return tensor.layout, lambda everywhere: measured(quantise(source, recipe, role) if recipe else None)
        if recipe.block(role) not in ((0, 0), (1, 0)):
            raise Unprobed(f"a tensor-parallel layer whose blocks span several rows, as in {recipe.name}")
        by_row = bool(recipe.block(role)[0])
        own = block_amax(source, (1, 0)) if by_row else amax(tensor.values).view(1, 1).cpu()
        ranks = tensor.ranks(COLUMNS) if by_row else tensor.ranks(ROWS, COLUMNS)
        shared = self.step.peers.share(f"{self.name} {gemm} {role} amax", own, ranks)

        def cast(everywhere: bool) -> Operand:
            largest = torch.stack(list(shared().values())).amax(0) if everywhere else own
            self.ledger.passed[SCALES].update([self.name] * (len(ranks) > 1))
            return measured(quantise(source, recipe, role, scale_for(largest, recipe, role)))

        return tensor.layout, cast

    def _gemm(
        self,
        call: ModuleCall,
        gemm: str,
        a: tuple[tuple[str, ...], Cast],
        b: tuple[tuple[str, ...], Cast],
        result: Local,
        bias: Tensor | None,
    ) -> None:
        ledger, name, by, turn = self.ledger, self.name, self.by, self.ledger.turn
        if tuple(map(PRODUCTS.get, zip(a[0], b[0], strict=True))) != result.layout:
            lies = " by ".join(" and ".join(each) for each in (a[0], b[0]))
            raise Unprobed(f"DTensor moves data inside its {gemm}: {lies} gives {' and '.join(result.layout)}")
        rows, columns = (spread(side, turn, SIDE) for side in result.values.shape)
        got, finite = result.values[rows, columns].to("cpu", copy=True), all_finite(result.values)
        # DTensor adds a share of the bias to each partial result.
        added = None if bias is None else bias[columns].float().cpu() / len(result.ranks(PARTIAL))
        sums = by.accumulations[gemm] if by else Accumulation()

        def check() -> None:
            operands = a[1](True), b[1](True)
            reading = compare(got, *operands, sums, added, rounded=False)
            if not finite:
                return  # The cause may lie in rows that were not kept. If the step is taken, the weights will show it.
            if not (reading.conforms or reading.in_bf16):
                if why := self.doubt(call, reading):
                    raise Unprobed(why)
                choices = ((False, False), (False, True), (True, False))
                if any(compare(got, a[1](i), b[1](j), sums, added, rounded=False).conforms for i, j in choices):
                    text = (
                        f"on rank {self.step.peers.rank} it scales by its own shard's amax, not by that of all shards"
                    )
                    ledger.note(SCALES, name, gemm, text)
            ledger.record(name, gemm, reading, operands, by)

        self.step.peers.later(name, check)
