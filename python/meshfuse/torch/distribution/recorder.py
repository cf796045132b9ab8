"""Runs ordinary PyTorch code on fake tensors of the global shapes, and lists its ATen ops in a graph."""

import contextlib
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import meshfuse as mf
from meshfuse.torch.compiler.graph.origin import name_of, place_of
from meshfuse.torch.distribution import whole_ops

aten = torch.ops.aten

_LIBRARIES = tuple(package.__path__[0] + os.sep for package in (torch, mf))
_AUTOGRAD_CALLS = (
    torch.autograd.grad,
    torch.autograd.backward,
    torch.Tensor.backward,
    torch.Tensor.register_hook,
)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _saved_tensor_hooks() -> object:
    """What `torch.utils.checkpoint` installs, and offloading too."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@dataclass(frozen=True)
class Input:
    fake: torch.Tensor
    source: str | torch.Tensor  # the name of an argument, or the tensor that was found


class Recorder:
    """Any tensor that the code uses and did not compute is *found*: it becomes an input, and is replaced by a
    fake one. So parameters need no list, and one that two modules share is found once.
    """

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.fake_mode = FakeTensorMode()
        self.inputs: list[Input] = []  # in the order of the graph's placeholders
        self.modules: list[str] = []  # the paths of those that are running, outermost first
        self._stand_ins: dict[int, torch.Tensor] = {}  # by the id of a found tensor
        self._nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}  # by id, which stays unique while held
        self._differentiates = torch.is_grad_enabled()
        self._differentiated: set[int] = set()  # the storages of tensors that require grad
        self._is_paused = False
        self._callers_hooks = _saved_tensor_hooks()
        self.met_checkpoint = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # The Python dispatcher makes batch norm declare that it writes its statistics.
        with self.fake_mode, enable_python_dispatcher(), _Ops(self), _Calls(self):
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def is_traced(self, x: object) -> bool:
        return isinstance(x, FakeTensor) and x.fake_mode is self.fake_mode

    def add_input(self, like: torch.Tensor, source: str | torch.Tensor) -> torch.Tensor:
        with self.paused(), self.fake_mode:
            fake = torch.empty(like.shape, dtype=like.dtype, device=like.device)
            fake.requires_grad_(like.requires_grad)
        self._nodes[id(fake)] = fake, self.graph.placeholder(f"input{len(self.inputs)}")
        self.inputs.append(Input(fake, source))
        return fake

    def stand_in(self, x: torch.Tensor) -> torch.Tensor:
        if not self.is_traced(x) and id(x) not in self._stand_ins:
            self._stand_ins[id(x)] = self.add_input(x, x)
        return self._stand_ins.get(id(x), x)

    def refuse(self, what: str, why: str, made_by: fx.Node | None = None) -> mf.Error:
        """The error cites where `made_by` was recorded, or else the line that is running."""
        node = made_by or self._placed(fx.Graph().placeholder("here"))
        return mf.Error(f"distribute cannot take {what}{place_of(node)}: {why}")

    def _placed(self, node: fx.Node) -> fx.Node:
        """Notes the running module and line as Dynamo would."""
        frame: Any = sys._getframe()
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        code = frame.f_code
        node.meta["stack_trace"] = f'File "{code.co_filename}", line {frame.f_lineno}, in {code.co_name}'
        node.meta["nn_module_stack"] = {path: (path, torch.nn.Module) for path in self.modules[-1:]}
        return node

    def _add(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._placed(self.graph.call_function(op, args, kwargs))

    def _node_of(self, x: torch.Tensor) -> fx.Node:
        node = self._nodes[id(x)][1]
        if x.requires_grad and self._differentiates:
            self._differentiated.add(x.untyped_storage()._cdata)
        if isinstance(x.grad_fn, BackwardCFunction):
            name = type(x.grad_fn).__name__.removesuffix("Backward")
            why = "meshfuse differentiates the forward ops, and would ignore its backward"
            raise self.refuse(f"the autograd.Function {name}", why, node)
        return node

    def _hides_gradient(self, x: torch.Tensor) -> bool:
        """True under no_grad, and for what `detach` gives, if the same memory requires grad otherwise."""
        passes_gradient = x.requires_grad and torch.is_grad_enabled()
        return not passes_gradient and x.untyped_storage()._cdata in self._differentiated

    def read(self, x: torch.Tensor) -> fx.Node:
        """The node for a use of `x`'s values, through which a gradient passes only if it does in eager."""
        node = self._node_of(x)
        return self._add(whole_ops.stop_gradient, node) if self._hides_gradient(x) else node

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_paused:
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # as in torch.tensor([1, 2]); its values stay known to `item`
            result = op(*args)
            constant = self._node_of(self.stand_in(args[0]))
            self._nodes[id(result)] = result, self._add(aten.clone.default, constant)
            return result
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.stand_in, (args, kwargs))
        self.met_checkpoint |= _saved_tensor_hooks() not in (None, self._callers_hooks)
        try:
            result = op(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            raise self.refuse(
                name_of(op), "a shape or Python's control flow would depend on a tensor's values"
            ) from None
        if not op._schema.is_mutable and not _tensors(result):
            return result

        if any(x.layout != torch.strided for x in _tensors(result)):
            raise self.refuse(name_of(op), "its result is not a dense tensor")

        given = dict(zip((parameter.name for parameter in op._schema.arguments), args, strict=False)) | kwargs
        written = _tensors([given.get(x.name) for x in op._schema.arguments if x.is_write])
        # Autograd does not see such a write, so the gradient goes on to the values that were there before.
        unseen = [node for x in written if (node := self._node_of(x)) and self._hides_gradient(x)]
        before = [self._add(aten.clone.default, node) for node in unseen]

        def operand(x: torch.Tensor) -> fx.Node:
            """A view stays an alias, so it is its reader that stops the gradient."""
            return self._node_of(x) if op.is_view or any(x is y for y in written) else self.read(x)

        node_args, node_kwargs = pytree.tree_map_only(torch.Tensor, operand, (args, kwargs))
        node = self._add(op, *node_args, **node_kwargs)
        for target, old in zip(unseen, before, strict=True):
            self._add(aten.copy_.default, target, self._add(whole_ops.straight_through, target, old))
        if isinstance(result, torch.Tensor):
            self._nodes[id(result)] = result, node
        for i, x in enumerate(result if isinstance(result, list | tuple) else ()):
            self._nodes[id(x)] = x, self._add(operator.getitem, node, i)
        return result


class _Ops(TorchDispatchMode):
    """Sees the ATen ops, after autocast and autograd have."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.run(op, args, kwargs or {})


def _with_inner_calls_seen(function: Any) -> Callable[..., Any]:
    """A copy of one of torch.nn.functional that runs its body, where the original asks the mode again."""
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    copy = types.FunctionType(function.__code__, names, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Calls(TorchFunctionMode):
    """Sees the Python calls, before a DTensor would take one over or a composite would fall apart."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _AUTOGRAD_CALLS:
            raise self._recorder.refuse(function.__name__, "autograd sees the whole call as one op")
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._recorder.stand_in, (args, kwargs or {}))
        if function is F.multi_head_attention_forward:
            with self:
                return _with_inner_calls_seen(function)(*args, **kwargs)
        if function in whole_ops.REPLACEMENTS:
            with self._recorder.paused():  # eager checks the arguments, and autocast has its say
                dtype = function(*args, **kwargs).dtype
            with torch._C._DisableAutocast():
                whole = whole_ops.REPLACEMENTS[function](dtype, *args, **kwargs)
            if whole is not None:
                return whole
        return function(*args, **kwargs)
