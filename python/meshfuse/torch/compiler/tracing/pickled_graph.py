"""An ATen graph as bytes, with its fake tensors and all that is known of its symbolic sizes."""

from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from meshfuse.torch.compiler.graph.traversal import nodes_of

# These hold the model's classes and the graphs of earlier stages, or repeat what `val` says.
_LEFT_OUT = {
    "eager_input_vals",
    "example_value",
    "from_node",
    "fwd_nn_module_stack",
    "fwd_source_fn_stack",
    "nn_module_stack",
    "source_fn_stack",
    "tensor_meta",
}


class _Pickler(GraphPickler):
    """PyTorch's own knows only the symbolic numbers that are integers."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, torch.SymFloat | torch.SymBool):
            return type(obj), (obj.node,)
        if isinstance(obj, SymNode):
            return SymNode, (obj._expr, obj.shape_env, obj.pytype, obj.hint)
        return super().reducer_override(obj)


class _PlainPickler(_Pickler):
    """For a graph of plain dense tensors. It loads faster, since no view is replayed."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, FakeTensor):
            layout = obj.untyped_storage(), obj.storage_offset(), tuple(obj.shape), obj.stride()
            return _fake_tensor, (self._unpickle_state, obj.dtype, obj.device, obj.requires_grad, layout)
        if isinstance(obj, torch.UntypedStorage) and obj.device.type == "meta":
            return _meta_storage, (obj.nbytes(),)  # once for all its views, as with any object
        return super().reducer_override(obj)


def _meta_storage(size: Any) -> torch.UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device="meta").untyped_storage()


def _fake_tensor(
    state: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool, layout: Any
) -> Any:
    with state.fake_mode.shape_env.suppress_guards():
        meta = torch.empty(0, dtype=dtype, device="meta").set_(*layout)
    return FakeTensor(state.fake_mode, meta, device).requires_grad_(requires_grad)


def _is_plain(x: torch.Tensor) -> bool:
    is_dense = type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested
    return is_dense and not (x.is_conj() or x.is_neg() or x.is_quantized)


def pickle_graph(module: fx.GraphModule) -> bytes:
    values = tree_leaves([node.meta.get("val") for node in nodes_of(module)])
    are_plain = all(_is_plain(x) for x in values if isinstance(x, torch.Tensor))
    pickler = _PlainPickler if are_plain else _Pickler
    with unset_fake_temporarily():  # its constants are real tensors
        return pickler.dumps(module, Options(None, lambda key: key not in _LEFT_OUT))


def unpickle_graph(pickled: bytes) -> tuple[fx.GraphModule, FakeTensorMode]:
    """Its sizes get a ShapeEnv of their own, as it was then. So it compiles to the same fusions as then."""
    fake_mode = FakeTensorMode(shape_env=ShapeEnv())
    with unset_fake_temporarily():
        module = GraphPickler.loads(pickled, fake_mode)
    assert isinstance(module, fx.GraphModule)
    for nested in module.modules():  # PyTorch may call these, and they come without their code
        if isinstance(nested, fx.GraphModule) and nested is not module:
            nested.recompile()
    return module, fake_mode
