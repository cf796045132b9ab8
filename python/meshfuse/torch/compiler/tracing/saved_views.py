"""Saves a tensor for the backward pass in place of a view of it.

PyTorch's partitioner keeps `w.t()` for each linear layer, and `x.view(-1, width)` beside it. Such a view
costs the host more time than a launch does, whereas inside the backward pass's fusion it costs nothing.
"""

from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from meshfuse.torch.compiler.fusing.translation import is_fused_view
from meshfuse.torch.compiler.graph.nodes import first_after_inputs


def save_bases_of_views(forward: fx.GraphModule, backward: fx.GraphModule, user_outputs: int) -> None:
    """What `forward` returns after `user_outputs` others is saved, and has the same name in `backward`."""
    (output,) = forward.graph.find_nodes(op="output")
    returned: Any = list(output.args[0])
    taken = {x.name: x for x in backward.graph.find_nodes(op="placeholder")}
    body = first_after_inputs(backward.graph)
    for i, saved in enumerate(returned[user_outputs:], user_outputs):
        views = _views_that_lead_to(saved) if isinstance(saved, fx.Node) else []
        if not views:
            continue
        returned[i] = views[0].all_input_nodes[0]
        copy = placeholder = taken[saved.name]
        readers = list(placeholder.users)
        placeholder.meta = placeholder.meta | {"val": returned[i].meta["val"]}
        with backward.graph.inserting_before(body):
            for view in views:
                copy = backward.graph.node_copy(view, lambda _, operand=copy: operand)  # type: ignore[misc]
        for reader in readers:
            reader.replace_input_with(placeholder, copy)
    output.args = (tuple(returned),)
    for node in reversed(forward.graph.nodes):
        if is_fused_view(node) and not node.users:
            forward.graph.erase_node(node)
    forward.recompile()
    backward.recompile()


def _views_that_lead_to(saved: fx.Node) -> list[fx.Node]:
    """From the first to `saved` itself. None needs a size that the backward pass may lack."""
    views: list[fx.Node] = []
    node = saved
    while is_fused_view(node) and len(node.all_input_nodes) == 1:
        if not free_symbols(node.all_input_nodes[0].meta["val"]) <= free_symbols(saved.meta["val"]):
            break
        views.insert(0, node)
        node = node.all_input_nodes[0]
    # The pieces of a split cannot be saved as one.
    return views[1:] if views and isinstance(node.meta["val"], list | tuple) else views
