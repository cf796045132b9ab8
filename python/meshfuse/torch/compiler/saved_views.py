"""Saves a weight for the backward pass in place of its transpose.

PyTorch's partitioner keeps `w.t()` for each linear layer. Making that view costs the host more time than a
launch does, whereas inside the backward pass's fusion it costs nothing.
"""

import torch
from torch import fx


def save_inputs_unpermuted(forward: fx.GraphModule, backward: fx.GraphModule, user_outputs: int) -> None:
    """What `forward` returns after `user_outputs` others is saved, and has the same name in `backward`."""
    (output,) = forward.graph.find_nodes(op="output")
    returned = list(output.args[0])
    taken = {x.name: x for x in backward.graph.find_nodes(op="placeholder")}
    body = next(x for x in backward.graph.nodes if x.op != "placeholder")
    for i, saved in enumerate(returned[user_outputs:], user_outputs):
        base = saved
        permutes: list[fx.Node] = []
        while isinstance(base, fx.Node) and base.target is torch.ops.aten.permute.default:
            permutes.insert(0, base)
            base = base.all_input_nodes[0]
        if not permutes or base.op != "placeholder":
            continue
        returned[i] = base
        view = placeholder = taken[saved.name]
        readers = list(placeholder.users)
        placeholder.meta = placeholder.meta | {"val": base.meta["val"]}
        with backward.graph.inserting_before(body):
            for permute in permutes:
                view = backward.graph.call_function(torch.ops.aten.permute.default, (view, permute.args[1]))
                view.meta = dict(permute.meta)
        for reader in readers:
            reader.replace_input_with(placeholder, view)
    output.args = (tuple(returned),)
    for node in reversed(forward.graph.find_nodes(op="call_function", target=torch.ops.aten.permute.default)):
        if not node.users:
            forward.graph.erase_node(node)
    forward.recompile()
    backward.recompile()
