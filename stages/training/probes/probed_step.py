"""The passes of one probed step: a tap on each module that has one, and an account of where FP8 work runs."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from fp8gate.kernels.attention.emulated import Fp8Attention
from fp8gate.stages.training.probes.autograd_graph import (
    ModuleCall,
    backward_pass,
    is_compiled,
    is_in_no_grad,
    leaves_of,
    nodes_since,
)
from fp8gate.stages.training.probes.flops import flops_of
from fp8gate.stages.training.probes.model_ledger import ModelLedger
from fp8gate.stages.training.probes.module_names import LOSS, ROOT, named_modules, parameter_name, plain_name
from fp8gate.stages.training.probes.operators import (
    OperatorCall,
    OperatorWatch,
    calling_line,
    is_being_recorded,
    sharding_work,
)
from fp8gate.stages.training.probes.optimiser.gradient_sums import GradientSums
from fp8gate.stages.training.probes.ranks.early_casts import EarlyCasts
from fp8gate.stages.training.probes.ranks.parallel_tap import ParallelTap
from fp8gate.stages.training.probes.ranks.peers import Peers
from fp8gate.stages.training.probes.taps.attention_tap import AttentionTap, TeAttentionTap
from fp8gate.stages.training.probes.taps.compiled_tap import CompiledTap, is_compiled_module
from fp8gate.stages.training.probes.taps.declared_recipe import ATTENTION, is_plain_layer, te_kind
from fp8gate.stages.training.probes.taps.gradients.function_tap import FunctionTap, users_function
from fp8gate.stages.training.probes.taps.gradients.hook_tap import check_hooks, has_users_hooks
from fp8gate.stages.training.probes.taps.gradients.module_tap import ModuleTap
from fp8gate.stages.training.probes.taps.linear_tap import LinearTap
from fp8gate.stages.training.probes.taps.tap import EagerHook, Step, Tap
from fp8gate.stages.training.probes.taps.te.tap import TeGemms, TeTap
from fp8gate.stages.training.probes.tensors import classes_of, is_sharded, tensors_in

_PLACE = "fp8gate"
"""The key under which an autograd node remembers the module that made it."""
_MAY_BE_FP8 = re.compile(r"(?i:float8|fp8|fp4)|^MX")
_BEFORE_A_GEMM = ("TBackward", "TransposeBackward", "PermuteBackward", "MmBackward", "AddmmBackward")
_MODEL_PARALLEL = ("all_to_all", "alltoall", "allreduce", "all_reduce", "reduce_scatter", "send", "recv")


class ProbedStep:
    def __init__(
        self,
        ledger: ModelLedger,
        models: Mapping[str, nn.Module],
        sums: GradientSums,
        functions: set[type],
        peers: Peers,
        *,
        compiled: bool = False,
        is_replay: bool = False,
    ) -> None:
        """If the models are `compiled` as a whole, their caller calls `enter` and `leave`.

        `functions` are the user's autograd functions that earlier steps met; this one adds to them.
        """
        self.ledger, self.models, self._functions, self._is_replay = ledger, models, functions, is_replay
        self.step = Step(ledger=ledger, sums=sums, peers=peers, outer_pass=backward_pass() if is_replay else -1)
        self.passes = 0
        self._hooks = ExitStack()
        self._watch = OperatorWatch(self._see)
        self._names: dict[int, str] = {}
        self._taps: dict[str, Tap] = {}
        self._tapped: dict[int, Tap] = {}
        self._stack: list[ModuleCall] = []
        self._fp8: dict[tuple[str, bool], str] = {}
        """By place, and by whether in the backward pass: where in the source FP8 work was first seen."""
        self._called: set[str] = set()
        self._multiplied: set[int] = set()
        """The parameters that modules with children put into GEMMs by themselves, by `id`."""
        self._outputs: dict[int, object] = {}
        """Of the modules whose hooks are running."""
        self._after_backward = False
        try:
            self._start(compiled=compiled)
        except BaseException:
            self._hooks.close()
            raise

    def _start(self, *, compiled: bool) -> None:
        self._early_casts = EarlyCasts(self.step, self._hooks, self._place_outside_layers)
        for prefix, model in self.models.items():
            self._install(prefix, model, compiled=compiled, hooked=not compiled)
        for name, module in named_modules(self.models):
            self._follow_parameters(name, module)
        TeGemms(self.step, self._hooks, self._te_gemm)
        for function in self._functions if not compiled or self._is_replay else ():
            FunctionTap(self.step, function, self._hooks)

    def watch_operators(self) -> None:
        """Not from inside `probing`, which would put the dispatch modes back as they were."""
        self._watch.start()

    def _install(self, path: str, module: nn.Module, *, compiled: bool = False, hooked: bool = True) -> None:
        name = plain_name(path)
        if id(module) in self._names or isinstance(module, torch.jit.ScriptModule):
            return
        self._names[id(module)] = name
        compiled = compiled or (not self._is_replay and is_compiled_module(module))
        tap = self._compiled_tap(path, module) if compiled else self._tap_for(name, module)
        if tap:
            self._taps[name] = self._tapped[id(module)] = tap
        if hooked and (compiled_call := module._compiled_call_impl) is not None:
            module._compiled_call_impl = functools.partial(self._around, module, compiled_call)
            self._hooks.callback(setattr, module, "_compiled_call_impl", compiled_call)
        elif hooked:
            self._hook(module, EagerHook)
        for key, child in () if compiled else module.named_children():
            # What a probed layer holds, such as its quantisers, is part of it.
            if tap is None or any(is_plain_layer(each) or te_kind(each) for each in child.modules()):
                self._install(f"{path}.{key}" if path else key, child)

    def _hook(self, module: nn.Module, kind: Callable[[Any], Any]) -> None:
        """Inside the module's other hooks, which may gather its weights or change its arguments."""
        self._hooks.enter_context(module.register_forward_pre_hook(kind(self.enter), with_kwargs=True))
        leave = kind(lambda module, _, output: self.leave(module, output))
        self._hooks.enter_context(module.register_forward_hook(leave, prepend=True, always_call=True))
        if has_users_hooks(module):
            self._hooks.enter_context(module.register_forward_hook(kind(self._after_hooks)))

    def _after_hooks(self, module: nn.Module, _: object, output: object) -> None:
        name, before = self._names[id(module)], self._outputs.pop(id(module), None)
        with self.ledger.probing(name):
            check_hooks(self.step, name, before, output)

    def _around(self, module: nn.Module, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.enter(module, args, kwargs)
        output = None
        try:
            return (output := call(*args, **kwargs))
        finally:
            self.leave(module, output)

    def _tap_for(self, name: str, module: nn.Module) -> Tap | None:
        """A new kind of module gets its tap here."""
        named, kind = self.ledger.expectation.layers, te_kind(module)
        if named is not None and name in named:
            return LinearTap(self.step, name, module)
        is_attention = any(fnmatchcase(name, each) for each in self.ledger.order.attention) and not kind
        if is_attention or (isinstance(module, Fp8Attention) and next(module.children(), None) is None):
            return AttentionTap(self.step, name)
        if kind:
            return TeAttentionTap(self.step, name) if kind == ATTENTION else TeTap(self.step, name, module, kind)
        if is_plain_layer(module) and named is None:
            # Reading a parametrised weight computes it again, which may change its state.
            if not is_parametrized(module) and getattr(module.weight, "ndim", 0) == 2:
                if is_sharded(module.weight):
                    return ParallelTap(self.step, name, module, self._early_casts, self._hooks)
                return LinearTap(self.step, name, module)
            if self.ledger.is_wanted(name):
                self.ledger.left_out[name] = "its weight is computed, or is no matrix"
        return ModuleTap(self.step, name, module) if next(module.children(), None) is None else None

    def _compiled_tap(self, path: str, module: nn.Module) -> Tap:
        inside = dict(named_modules({path: module}))
        for name, each in inside.items():
            if te_kind(each) and id(each) not in self._names and (tap := self._tap_for(name, each)):
                # Transformer Engine's modules break the graph anyway.
                self._names[id(each)], self._taps[name], self._tapped[id(each)] = name, tap, tap
                self._hook(each, torch.compiler.disable)
        return CompiledTap(self.step, plain_name(path), inside, functools.partial(self._replaying, path))

    @contextmanager
    def _replaying(self, path: str, twin: nn.Module) -> Iterator[Step]:
        inner = ProbedStep(
            self.ledger, {path: twin}, GradientSums(self.ledger), self._functions, self.step.peers, is_replay=True
        )
        inner.watch_operators()
        try:
            yield inner.step
        finally:
            inner.close()
            inner.step.sums.close()

    def _follow_parameters(self, name: str, module: nn.Module) -> None:
        for key, parameter in module.named_parameters(recurse=False):
            self.step.sums.follow(parameter_name(name, key), parameter)
        self._follow_uses(name, module)

    def _follow_uses(self, name: str, module: nn.Module) -> None:
        """The switch to FP8 may cut any parameter off. After that, only those without a gradient are followed."""
        for key, parameter in module.named_parameters(recurse=False):
            own = parameter_name(name, key)
            is_settled = self.ledger.steps and own in self.ledger.weights.reached
            if parameter.requires_grad and not (is_settled or is_sharded(parameter)):
                self.step.dependence.follow(own, parameter)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        """A hook that was removed during the module's earlier hooks is still called, and without `kwargs`."""
        if kwargs is None or self.step.paused or id(module) not in self._names:
            return
        call = ModuleCall(self._names[id(module)], module, args, kwargs)
        starts_pass = not self._stack and not self.step.in_backward()
        self._stack.append(call)
        self._called.add(call.name)
        with self.ledger.probing(call.name):
            if starts_pass:
                self.passes, self._after_backward = self.passes + 1, False
                self.step.sums.before_pass()
            self._follow_uses(call.name, module)  # FSDP2 has only just gathered them.
            if tap := self._tapped.get(id(module)):
                tap.enter(call)
                call.is_entered = True

    def leave(self, module: nn.Module, output: object) -> None:
        """A pass that raised, as a recomputed one does once it has gone far enough, has no output."""
        if self.step.paused or not (self._stack and self._stack[-1].module is module):
            return
        call, tap = self._stack.pop(), self._tapped.get(id(module))
        with self.ledger.probing(call.name):
            call.output, call.nodes = output, nodes_since(call.first_node, tensors_in(output))
            self._mark_nodes(call, tap)
            self._follow_gathered(call)
            if not ((tap and tap.counts_flops) or self.step.in_backward()):
                self.ledger.flops[""] += call.flops or self._hidden_flops(call)
            if isinstance(tap, LinearTap | ModuleTap) and not self.step.in_backward():
                self.step.dependence.after_call(call, in_no_grad=call.in_no_grad or self._in_no_grad())
            if tap and call.is_entered and output is not None:
                tap.leave(call)
        if has_users_hooks(module):
            self._outputs[id(module)] = output
        call.nodes, call.kept, call.output = [], None, None

    def _mark_nodes(self, call: ModuleCall, tap: Tap | None) -> None:
        for node in call.nodes:
            if _PLACE in node.metadata:
                continue
            node.metadata[_PLACE] = call.name
            if tap is None and node.name().startswith(_BEFORE_A_GEMM):
                self._multiplied.update(map(id, leaves_of([node])))
            elif tap is None and (function := users_function(node)):
                self._functions.add(function)
            elif is_compiled(node) and not isinstance(tap, CompiledTap):
                self._note_hidden_layers(node)
        if isinstance(tap, LinearTap):
            self._disown_hooks(call)

    def _disown_hooks(self, call: ModuleCall) -> None:
        """A caller's hook on a layer's output runs under the layer's node, but no check of the layer sees it."""
        y = next(tensors_in(call.output), None)
        if y is not None and y.grad_fn and not y._backward_hooks and any(y.grad_fn is node for node in call.nodes):
            metadata: Any = y.grad_fn.metadata
            name = call.name
            metadata[_PLACE] = self._stack[-1].name if self._stack else LOSS
            y.grad_fn.register_prehook(lambda _: metadata.update({_PLACE: name}))

    def _note_hidden_layers(self, node: Any) -> None:
        used = {id(leaf) for leaf in leaves_of([node])}
        for name, tap in self._taps.items():
            is_plain = isinstance(tap, LinearTap) and type(tap.layer) is nn.Linear
            if (
                isinstance(tap, LinearTap)
                and id(tap.layer.weight) in used
                and (not is_plain or self.ledger.is_wanted(name))
            ):
                self.ledger.not_judged(name, "a compiled function calls it; compile the module around it instead")

    def _follow_gathered(self, call: ModuleCall) -> None:
        """FSDP2 and ZeRO 3 give a module whole weights only for its passes."""
        gathers = "FSDPModule" in classes_of(call.module, "torch")
        for name, module in named_modules({call.name: call.module}) if gathers else [(call.name, call.module)]:
            self._follow_parameters(name.removeprefix(f"{ROOT}."), module)
        if not gathers and any(map(is_sharded, call.module.parameters(recurse=False))):
            self.step.sums.model_is_split = True

    def _hidden_flops(self, call: ModuleCall) -> int:
        """An estimate for an FP8 module whose kernels are no operators, so that it stays in the denominator."""
        x = next(tensors_in(call.args), None)
        if x is None or not x.ndim or not (call.ran_fp8 or _MAY_BE_FP8.search(type(call.module).__name__)):
            return 0
        weights = [each for each in call.module.parameters(recurse=False) if each.ndim > 1]
        return sum(2 * x.shape[:-1].numel() * each.shape[-2:].numel() for each in weights)

    def _place(self) -> tuple[str | None, bool]:
        """Where the work under way belongs, and whether that is a backward pass. None is outside the passes."""
        if self._stack:
            return self._stack[-1].name, False
        if not self.step.in_backward():
            return None if self._after_backward or not self.passes else LOSS, False
        node: Any = torch._C._current_autograd_node()
        self._after_backward = True
        if node is None or node.name().endswith("AccumulateGrad"):
            return None, True
        return node.metadata.get(_PLACE, LOSS), True

    def _place_outside_layers(self) -> str | None:
        place = self._place()[0]
        return None if isinstance(self._taps.get(place or ""), LinearTap) else place

    def _see(self, operator: OperatorCall) -> None:
        if not self.step.open or self.step.paused:
            return
        try:
            self._account_for(operator)
        except Exception as error:
            self.ledger.crashed(f"the operator {operator.name}", error)

    def _account_for(self, operator: OperatorCall) -> None:
        (place, backward), call = self._place(), self._stack[-1] if self._stack else None
        if dtype := operator.fp8_dtype():
            if place is None and self._after_backward and any(each.grad_fn for each in tensors_in(operator.args)):
                place = None if backward else LOSS  # A further loss on the same forward pass.
            work = sharding_work() if place is None or (place, backward) not in self._fp8 else None
            if place is None or work == "reduce":
                sums, formats = self.step.sums, [each for each in (dtype, self.step.sums.fp8) if each]
                sums.fp8 = sums.fp8 if work == "gather" else max(formats, key=lambda each: torch.finfo(each).eps)
            elif work is None:
                self._note_fp8(place, backward)
        if isinstance(tap := self._taps.get(place or ""), CompiledTap):
            if flops_of(operator.name, operator.args, operator.result) and not is_being_recorded():
                with self.ledger.probing(tap.name):
                    tap.see(operator, backward=backward)
        elif call:
            call.flops += flops_of(operator.name, operator.args, operator.result)
            call.drew_random_numbers |= operator.draws_random_numbers()
        if not (self.step.in_backward() or isinstance(tap, CompiledTap)):
            self._follow_values(operator)
        if call and operator.is_collective() and not self.step.in_backward():
            self.step.sums.model_is_split |= (
                any(kind in operator.name for kind in _MODEL_PARALLEL)
                and not sharding_work()
                and any(each.numel() > 1 for each in tensors_in(operator.args))
            )

    def _in_no_grad(self) -> bool:
        return any(call.in_no_grad for call in self._stack)

    def _follow_values(self, operator: OperatorCall) -> None:
        loss = operator.args[0] if operator.name == "ones_like" else None
        if loss is None or not (loss.numel() == 1 and loss.requires_grad):
            self.step.dependence.see(operator, in_no_grad=is_in_no_grad() or self._in_no_grad())
            return
        # This is how a backward pass begins.
        self.step.dependence.differentiate([loss])
        outside = (node for node in nodes_since(0, [loss]) if _PLACE not in node.metadata)
        self._functions.update(filter(None, map(users_function, outside)))

    def _note_fp8(self, place: str, backward: bool) -> None:
        if (place, backward) not in self._fp8:
            self._fp8[place, backward] = calling_line()
        if self._stack:
            self._stack[-1].ran_fp8 = True

    def _te_gemm(self, in_fp8: bool, flops: int) -> Tap | None:
        place, backward = self._place()
        if in_fp8:
            self._note_fp8(place or "the delayed wgrads", backward)
        tap = self._taps.get(place or "")
        if self._stack and not isinstance(tap, TeTap):
            self._stack[-1].flops += flops
        return tap

    def close(self) -> None:
        """After the step's last pass."""
        ledger = self.ledger
        self._watch.stop()
        self._hooks.close()
        for name, tap in self._taps.items():
            with ledger.probing(name):
                tap.close()
        self.step.open = False
        ledger.weights.in_loss |= self.step.dependence.of_loss()
        for (place, backward), line in self._fp8.items():
            owner = self._taps.get(place)
            has_failed = any(each.layer == place for check in ("audit", "layers") for each in ledger.problems[check])
            if not (has_failed or (owner and owner.judged(backward=backward))):
                where = f"FP8 in {'the backward pass, ' * backward}{line or 'its code'}"
                ledger.not_judged(place, ledger.left_out.get(place, where))
        if not ledger.warming_up:
            self._list_unseen()
        self._taps, self._tapped, self._outputs = {}, {}, {}

    def _list_unseen(self) -> None:
        """A layer that was never seen to run must not drop out of the count, nor one that is FP8 by its name alone."""
        ledger = self.ledger
        for name, module in named_modules(self.models):
            tap, kind = self._taps.get(name), type(module).__name__
            if isinstance(tap, LinearTap) and name not in ledger.left_out:
                ledger.wanted.setdefault(name, ledger.is_wanted(name))
                if name not in self._called and id(tap.layer.weight) in self._multiplied:
                    with ledger.probing(name):
                        tap.note_bypassed()
            has_matrix = any(each.ndim > 1 for each in module.parameters(recurse=False))
            unknown = isinstance(tap, ModuleTap) and has_matrix and name in self._called
            if unknown and _MAY_BE_FP8.search(kind) and ledger.is_selected(name):
                ledger.left_out.setdefault(name, f"a {kind}, which is not a known kind of layer")
