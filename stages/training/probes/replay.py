"""Running a module of the user's once more, so that nothing of the training changes."""

import copy
import enum
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.utils._python_dispatch import TorchDispatchMode

from fp8gate.stages.training.probes.autograd_graph import ModuleCall, leaves_of, nodes_since
from fp8gate.stages.training.probes.operators import OperatorCall
from fp8gate.stages.training.probes.tensors import Unprobed, is_plain, is_sharded, tensors_in

LARGEST_COPIED = 1 << 22
"""Elements of a buffer. A larger one is shared, and a replay that writes to it is stopped."""
LONGEST_COPIED = 4096
"""Items of a container."""
DEEPEST_COPIED = 3
"""Objects within objects, counted from a module."""
_CONTAINERS = (list, dict, set, deque)
_SHARED = (type, enum.Enum, types.ModuleType, types.FunctionType)
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
_KEPT_HOOKS = ("torch.nn.", "fp8gate.kernels.", "fp8gate.stages.training.linear_layers")
"""Where hooks come from that are part of what a layer computes."""
_WRAPPERS = ("torch.distributed.", "deepspeed.", "megatron.core.distributed.", "fp8gate.stages.training.")
"""Where hooks come from that compute nothing."""


def _origin(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def is_users_hook(hook: Any) -> bool:
    return not _origin(hook).startswith((*_KEPT_HOOKS, *_WRAPPERS))


class Twin:
    """A copy of a module and its arguments as a call begins. It shares the weights' memory, and nothing else."""

    def __init__(self, call: ModuleCall, stand_ins: Mapping[int, Tensor] | None = None) -> None:
        """With `stand_ins` for some tensors, by `id`, all other floats become FP32."""
        module, arguments, self.autocast_dtypes = call.module, (call.args, call.kwargs), call.autocast
        self.lost_hooks = False
        """Whether the original has hooks of the user's, which a replay must not call again."""
        self.tensors: dict[int, Tensor] = {}
        """The copy of each tensor, by the original's `id`."""
        self.owned: set[int] = set()
        """The addresses of the memory that is the twin's alone."""
        self._inside = {id(each) for each in module.modules()}
        self._copies: dict[int, Any] = dict(stand_ins or {})
        self._widens = stand_ins is not None
        self._pairs: list[tuple[nn.Module, nn.Module]] = []
        self._inputs = [(tensor, tensor._version) for tensor in tensors_in(arguments) if not tensor.is_inference()]
        self._input_ids = {id(tensor) for tensor, _ in self._inputs}
        self.module: nn.Module = self._copy(module, 0)
        self.args, self.kwargs = self._copy(arguments, 0)
        self._copies.clear()  # Its keys outlive the objects that they stand for.
        self._generators = _generator_states()

    def again(self, stand_ins: Mapping[int, Tensor] | None) -> "Twin":
        """A copy of this copy, so that several replays meet the same state."""
        twin = Twin(ModuleCall("", self.module, self.args, self.kwargs), stand_ins)
        twin._generators, twin.autocast_dtypes = self._generators, self.autocast_dtypes
        return twin

    def require_unchanged(self) -> None:
        if any(tensor._version != version for tensor, version in self._inputs):
            raise Unprobed("its input was changed in place")
        if any(type(each) is nn.Parameter and not is_plain(each) for each in self.module.parameters()):
            raise Unprobed("its weights had been released")

    def take_present_weights(self) -> None:
        """Sharded weights are whole only while their module runs, forwards or backwards."""
        for original, twin in self._pairs:
            for key, parameter in original._parameters.items():
                if is_sharded(twin._parameters[key]) and not is_sharded(parameter):
                    twin._parameters[key] = self._copy(parameter, 0)

    @contextmanager
    def running(self) -> Iterator["Isolation"]:
        """With the random numbers of the moment at which the twin was made."""
        own = {id(tensor) for tensor in self.tensors.values()}
        with ExitStack() as contexts:
            classes = {cls for original, _ in self._pairs for cls in type(original).__mro__}
            isolation = contexts.enter_context(isolated(classes, self.owned, own))
            _set_generators(self._generators)
            yield isolation

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """As it was when the twin was made."""
        with ExitStack() as contexts:
            for kind, dtype in self.autocast_dtypes.items():
                contexts.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield

    def backward(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        own = {id(tensor) for tensor in self.tensors.values()}
        if any(id(leaf) not in own and isinstance(leaf, nn.Parameter) for leaf in leaves_of(nodes_since(0, outputs))):
            raise Unprobed("it reaches weights by another way than its own attributes")
        torch.autograd.backward(outputs, gradients)

    def keeps_results(self) -> bool:
        """After a replay: whether a module holds on to a differentiable result, such as an auxiliary loss."""
        attributes = [list(vars(twin).values()) for _, twin in self._pairs]
        return any(tensor.grad_fn is not None for tensor in tensors_in(attributes))

    def _copy(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, (bool, int, float, str, *_SHARED)):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # What refers to itself is shared at that point.
            self._copies[id(value)] = self._fresh(value, depth)
        return self._copies[id(value)]

    def _fresh(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            self.tensors[id(value)] = self._tensor(value)
            return self.tensors[id(value)]
        if isinstance(value, nn.Module):
            return self._module(value) if id(value) in self._inside else value
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            return copy.deepcopy(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._copy(value.__self__, depth))
        if type(value) is functools.partial:
            function, args, keywords = (self._copy(each, depth) for each in (value.func, value.args, value.keywords))
            return functools.partial(function, *args, **keywords)
        if isinstance(value, (tuple, *_CONTAINERS)):
            return self._container(value, depth) if len(value) <= LONGEST_COPIED else value
        constructor: object = type(value).__new__
        plain = constructor is object.__new__ and not hasattr(type(value), "__del__")
        if plain and depth < DEEPEST_COPIED and hasattr(value, "__dict__") and not getattr(value, "__slots__", None):
            twin = self._copies[id(value)] = object.__new__(type(value))
            vars(twin).update({key: self._copy(item, depth + 1) for key, item in vars(value).items()})
            return twin
        return value

    def _container(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = self._copy(item, depth)
            return twin
        items = [self._copy(item, depth) for item in value]
        if type(value) in (tuple, list):
            return type(value)(items)
        return value._make(items) if hasattr(value, "_make") else copy.copy(value)

    def _tensor(self, tensor: Tensor) -> Tensor:
        twin, trained = tensor.detach(), isinstance(tensor, nn.Parameter)
        if not (trained or id(tensor) in self._input_ids) and is_plain(tensor) and tensor.numel() <= LARGEST_COPIED:
            twin = twin.to(torch.float32 if self._widens and twin.is_floating_point() else twin.dtype, copy=True)
            self.owned.add(twin.untyped_storage().data_ptr())
        twin.requires_grad_(tensor.requires_grad and (trained or id(tensor) in self._input_ids))
        if trained and type(tensor) is nn.Parameter:
            twin = nn.Parameter(twin, tensor.requires_grad)
            vars(twin).update({key: item for key, item in vars(tensor).items() if isinstance(item, bool | int | str)})
        return twin

    def _module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, OptimizedModule):
            inner: nn.Module = self._copy(module._orig_mod, 0)
            return inner
        # FSDP2 puts a class of its own in front of the module's.
        cls = next(each for each in type(module).__mro__ if not each.__module__.startswith("torch.distributed.fsdp"))
        twin: nn.Module = object.__new__(cls)
        self._copies[id(module)] = twin
        self._pairs.append((module, twin))
        for key, value in vars(module).items():
            if key in _BACKWARD_HOOKS or key in _FORWARD_HOOKS:
                vars(twin)[key] = self._hooks(value, forward=key in _FORWARD_HOOKS)
            elif key == "forward":
                vars(twin)[key] = self._copy(getattr(value, "_torchdynamo_orig_callable", value), 0)
            elif key != "_compiled_call_impl":
                vars(twin)[key] = self._copy(value, 0)
        return twin

    def _hooks(self, hooks: dict[int, Any], *, forward: bool) -> dict[int, Any]:
        kept = type(hooks)()
        for key, hook in hooks.items():
            if forward and _origin(hook).startswith(_KEPT_HOOKS):
                kept[key] = hook
            else:
                self.lost_hooks |= not _origin(hook).startswith(_WRAPPERS)
        return kept


class Isolation(TorchDispatchMode):
    """Stops code that would talk to other ranks, write to memory that is not its own, or train another's weights."""

    supports_higher_order_operators = True

    def __init__(self, owned: set[int], parameters: set[int], undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owned, self._parameters, self._undo = set(owned), parameters, undo
        self.wrote_globals = self.drew_random_numbers = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        if "c10d" in func.namespace:
            raise Unprobed("it communicates with other ranks")
        if any(
            isinstance(each, nn.Parameter) and each.requires_grad and id(each) not in self._parameters for each in args
        ):
            raise Unprobed("it reaches weights by another way than its own attributes")
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self._undo.callback(generator.set_state, generator.get_state())
        if schema is not None and schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
            written = [
                given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write
            ]
            if not _addresses(written) <= self._owned:
                raise Unprobed("it writes to a tensor that the training goes on using")
        result = func(*args, **kwargs)
        self.drew_random_numbers |= OperatorCall(func, "", args, kwargs, result).draws_random_numbers()
        self._owned |= _addresses(result) - (set() if func is torch.ops.aten.lift_fresh.default else _addresses(args))
        return result


def _addresses(value: object) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors_in(value) if is_plain(each) and each.numel()}


@contextmanager
def isolated(classes: Iterable[type], owned: set[int], parameters: set[int]) -> Iterator[Isolation]:
    """Afterwards the random generators are as before, and so are the variables of these classes and their files."""
    with ExitStack() as undo:
        isolation = Isolation(owned, parameters, undo)
        undo.callback(_set_generators, _generator_states())
        for owner in {each for cls in classes if _is_users(cls) for each in (cls, sys.modules.get(cls.__module__))}:
            for key, value in list(vars(owner).items()) if owner else ():
                small = isinstance(value, _CONTAINERS) and len(value) <= LONGEST_COPIED
                if not key.startswith("__") and (small or value is None or isinstance(value, int | float | Tensor)):
                    undo.callback(_restore, isolation, owner, key, value, copy.copy(value) if small else None)
        # The identity hooks keep what is saved in here out of an enclosing checkpoint's count.
        undo.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(isolation)
        yield isolation


def _is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in ("torch", "builtins", "abc", "typing")


def _restore(isolation: Isolation, owner: Any, key: str, value: Any, contents: Any) -> None:
    if vars(owner).get(key) is not value:
        isolation.wrote_globals |= isinstance(vars(owner).get(key), Tensor)
        setattr(owner, key, value)
    if contents is not None and _identities(value) != _identities(contents):
        isolation.wrote_globals |= any(tensor.requires_grad for tensor in tensors_in(value))
        value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(contents)


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def _generator_states() -> tuple[Any, ...]:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return torch.get_rng_state(), on_gpu, random.getstate(), np.random.get_state()


def _set_generators(states: tuple[Any, ...]) -> None:
    on_cpu, on_gpu, pythons, numpys = states
    torch.set_rng_state(on_cpu)
    if on_gpu is not None:
        torch.cuda.set_rng_state(on_gpu)
    random.setstate(pythons)
    np.random.set_state(numpys)
