"""Graphs that choose their own streams, which PyTorch runs op by op.

Dynamo does not record `with torch.cuda.stream(s)` as an op. It marks the nodes inside with the stream's
index, and leaves the switching to the backend. Such a graph is neither fused nor given to AOTAutograd:
grouping would move work across the waits, and eager autograd already runs each op's gradient on that
op's stream.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index


def uses_streams(module: fx.GraphModule) -> bool:
    return any(map(_names_a_stream, module.graph.nodes)) or any(
        map(uses_streams, _bodies_of(module).values())
    )


def run_on_marked_streams(module: fx.GraphModule, entered: int | None = None) -> Callable[..., Any]:
    """Rewrites `module` so that each op runs on its stream. Its caller is on the stream `entered`."""
    graph = module.graph
    # Once freed, memory is reused on the stream that allocated it, whatever another is still doing with
    # it. A variable would have kept it until after the wait, but a graph frees at the last use.
    crossing = [x for x in graph.nodes if any(_stream_of(user) != _stream_of(x) for user in x.users)]
    with graph.inserting_before(graph.output_node()):
        graph.call_function(_keep_until_here, tuple(crossing))
    bodies = _bodies_of(module)
    for node in graph.nodes:
        index = _stream_of(node)
        for operand in node.all_input_nodes:
            if operand in bodies:
                run_on_marked_streams(bodies.pop(operand), index)
        if index is not None and index != entered and node.op.startswith("call_"):
            node.op, node.target = "call_function", _on_stream(index, _function_of(node, module))
    module.recompile()
    return module.forward


def _bodies_of(module: fx.GraphModule) -> dict[fx.Node, fx.GraphModule]:
    """The graphs of its checkpoints, conditions and the like."""
    children = {name: child for name, child in module.named_children() if isinstance(child, fx.GraphModule)}
    return {x: children[x.target] for x in module.graph.find_nodes(op="get_attr") if x.target in children}


def _stream_of(node: fx.Node) -> int | None:
    index: int | None = node.meta.get("custom", {}).get("stream")
    return index


def _names_a_stream(node: fx.Node) -> bool:
    return (
        _stream_of(node) is not None
        or str(node.target).startswith("streams.")  # PyTorch's ops that wait and record
        or any(
            isinstance(x.meta.get("example_value"), torch.Stream | torch.Event) for x in node.all_input_nodes
        )
    )


def _function_of(node: fx.Node, module: fx.GraphModule) -> Callable[..., Any]:
    target = node.target
    if not isinstance(target, str):
        return target
    if node.op == "call_module":
        return module.get_submodule(target)
    return lambda receiver, *args, **kwargs: getattr(receiver, target)(*args, **kwargs)


def _on_stream(index: int, function: Callable[..., Any]) -> Callable[..., Any]:
    def on_stream(*args: Any, **kwargs: Any) -> Any:
        stream: Any = get_external_object_by_index(index)
        with stream:
            return function(*args, **kwargs)

    return on_stream


def _keep_until_here(*values: Any) -> None:
    pass
