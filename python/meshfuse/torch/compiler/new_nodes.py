"""Adds nodes to a graph that has been traced."""

from typing import Any

from torch import fx


def add_call(origin: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """At the graph's point of insertion. The node has a fake result, and comes from where `origin` does."""
    node = origin.graph.call_function(op, args, kwargs)
    values: Any = fx.map_arg(args, lambda x: x.meta["val"])
    with origin.meta["val"].fake_mode:
        node.meta = origin.meta | {"val": op(*values, **kwargs)}
    return node
