"""Brings together the ops that find sizes in data, since each of them ends a fusion.

    m0 = chosen == 0                  m0 = chosen == 0
    i0 = nonzero(m0)                  m1 = chosen == 1
    y0 = expert0(x[i0])      ->       i0 = nonzero(m0)
    m1 = chosen == 1                  i1 = nonzero(m1)
    i1 = nonzero(m1)                  y0 = expert0(x[i0])
    y1 = expert1(x[i1])               y1 = expert1(x[i1])

All the masks are then one kernel, and the host waits for the GPU in one place.
"""

from collections.abc import Collection

import torch
from torch import fx

from meshfuse.torch.compiler.graph.effects import is_pure, mutates
from meshfuse.torch.compiler.graph.traversal import after_operands


def gather_makers(graph: fx.Graph, makers: Collection[fx.Node]) -> None:
    run: list[fx.Node] = []  # makers that stand side by side
    since: set[fx.Node] = set()  # the first of those, and all that follows it
    for node in list(graph.nodes):
        if mutates(node):
            run, since = [], set()
        elif node in makers:
            operands = _operands_among(node, since)
            if run and _can_move(node, operands, makers):
                for operand in operands:
                    run[0].prepend(operand)
                since -= set(operands)
                run[-1].append(node)
                run.append(node)
            else:
                run, since = [node], set()
        if run:
            since.add(node)


def _operands_among(node: fx.Node, others: set[fx.Node]) -> list[fx.Node]:
    """Those that the node is computed from, in order."""
    return after_operands([node], lambda x: [y for y in x.all_input_nodes if y in others])[:-1]


def _can_move(maker: fx.Node, operands: list[fx.Node], makers: Collection[fx.Node]) -> bool:
    """Operands that others read too would be held for longer."""
    moved = {maker, *operands}
    return (
        isinstance(maker.target, torch._ops.OpOverload)
        and maker.target.namespace == "aten"
        and all(x not in makers and x.users.keys() <= moved for x in operands)
        and all(is_pure(x) or getattr(x.target, "is_view", False) for x in operands)
    )
