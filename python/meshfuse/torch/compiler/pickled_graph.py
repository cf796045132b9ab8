"""An ATen graph as bytes, with its fake tensors and all that is known of its symbolic sizes."""

from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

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


def pickle_graph(module: fx.GraphModule) -> bytes:
    with unset_fake_temporarily():  # its constants are real tensors
        return _Pickler.dumps(module, Options(None, lambda key: key not in _LEFT_OUT))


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
