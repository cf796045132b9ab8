"""Walks a graph without recursion, since a chain of ops may be longer than Python's stack is deep."""

from collections.abc import Callable, Iterable, Iterator

from torch import fx


def after_operands(
    roots: Iterable[fx.Node], operands: Callable[[fx.Node], Iterable[fx.Node]]
) -> list[fx.Node]:
    """The roots and all that `operands` leads to from them, each once and after its own operands."""
    ordered: dict[fx.Node, None] = {}
    for root in roots:
        path = [] if root in ordered else [(root, iter(operands(root)))]
        while path:
            node, remaining = path[-1]
            operand = next((x for x in remaining if x not in ordered), None)
            if operand is None:
                ordered[node] = None
                path.pop()
            else:
                path.append((operand, iter(operands(operand))))
    return list(ordered)


def chains_among(
    nodes: Iterable[fx.Node], may_follow: Callable[[list[fx.Node], fx.Node], bool]
) -> list[list[fx.Node]]:
    """The runs of two or more in which each node is the only reader of the one before, its first operand."""
    chains: dict[fx.Node, list[fx.Node]] = {}  # by their last node
    for node in nodes:
        last = node.all_input_nodes[0]
        goes_on = last in chains and len(last.users) == 1 and may_follow(chains[last], node)
        chains[node] = [*chains.pop(last), node] if goes_on else [node]
    return [chain for chain in chains.values() if len(chain) > 1]


def nodes_of(module: fx.GraphModule) -> Iterator[fx.Node]:
    """With those of its checkpoints, conditions and the like."""
    return (x for part in module.modules() if isinstance(part, fx.GraphModule) for x in part.graph.nodes)
