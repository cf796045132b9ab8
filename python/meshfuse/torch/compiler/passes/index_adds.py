"""Makes one `index_add` of several in a row, as the experts of a mixture write them.

    y1 = y0.index_add(0, i, a)      ->      y2 = y0.index_add(0, cat([i, j]), cat([a, b]))
    y2 = y1.index_add(0, j, b)

Each would else copy the whole table before it adds to it. The kernel reads `a` and `b` where they lie.
"""

import itertools

import torch
from torch import fx

from meshfuse.torch.compiler.graph.effects import mutates
from meshfuse.torch.compiler.graph.nodes import add_call
from meshfuse.torch.compiler.graph.sizes import extents_from_data
from meshfuse.torch.compiler.graph.traversal import chains_among

aten = torch.ops.aten

# All the addends are held until the last is known, and the kernel chooses among them at each element.
_MOST_MERGED = 8


def merge_index_adds(graph: fx.Graph) -> None:
    writes_so_far = dict(zip(graph.nodes, itertools.accumulate(map(mutates, graph.nodes)), strict=True))

    def may_follow(chain: list[fx.Node], node: fx.Node) -> bool:
        """The reads of the earlier ones move down to it, and must not pass a write."""
        passes_a_write = writes_so_far[chain[-1]] != writes_so_far[node]
        return len(chain) < _MOST_MERGED and not passes_a_write and _are_alike(chain[-1], node)

    for chain in chains_among(filter(_is_plain_index_add, graph.nodes), may_follow):
        last = chain[-1]
        dim = last.args[1]
        with graph.inserting_before(last):
            index = add_call(last, aten.cat.default, [x.args[2] for x in chain], 0)
            source = add_call(last, aten.cat.default, [x.args[3] for x in chain], dim)
        last.args = (chain[0].args[0], dim, index, source)
        for node in reversed(chain[:-1]):
            graph.erase_node(node)


def _is_plain_index_add(node: fx.Node) -> bool:
    return (
        node.target is aten.index_add.default
        and not node.kwargs
        and len(node.all_input_nodes) == 3
        and all(x.meta["val"].ndim > 0 for x in node.all_input_nodes)
        and not any(map(extents_from_data, node.all_input_nodes))  # each such size has a fusion to itself
    )


def _are_alike(a: fx.Node, b: fx.Node) -> bool:
    index_types = {x.all_input_nodes[1].meta["val"].dtype for x in (a, b)}
    return bool(a.args[1] == b.args[1]) and len(index_types) == 1
