"""Says where in the model a node of an ATen graph comes from.

An origin is one line, such as

    aten.silu_backward in the backward of layers.3.mlp at /home/me/model.py:42

It has the op that the model or autograd called, which may have been decomposed into several nodes. The
module's path starts at the function that was compiled, so a block that is compiled once for all layers names
none of them.
"""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from meshfuse.torch.compiler.graph.traversal import nodes_of

_FRAME = re.compile(r'^ {0,2}File "(.*?)", line (\d+), in ', re.MULTILINE | re.DOTALL)
_VARIABLE = re.compile(r"^[LG]\['(\w+)'\]")
_MEMBER = re.compile(r"""\._(?:modules|parameters|buffers)\[(['"])(.*?)\1\]""")
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def origin_of(node: fx.Node) -> str:
    origin: str = node.meta.get("origin") or _describe(node)
    return origin


def argument_names(captured: fx.GraphModule) -> list[str]:
    """What the model calls each argument of a graph that Dynamo captured, as in `layers.0.mlp.weight`."""
    placeholders = captured.graph.find_nodes(op="placeholder")
    sources = [getattr(x.meta.get("grapharg"), "source", None) for x in placeholders]
    return [_path(source.name) if source else x.name for x, source in zip(placeholders, sources, strict=True)]


def record_origins(module: fx.GraphModule, arguments: Sequence[str]) -> None:
    """Leaves each node's origin in its `meta`, where it outlasts Dynamo's records and passes to copies."""
    for node in nodes_of(module):
        argument = _argument_behind(node.meta.get("desc"), arguments) if node.op == "placeholder" else None
        node.meta["origin"] = _one_line(argument) if argument else _describe(node)


def place_of(node: fx.Node) -> str:
    """The module and the line, with a space in front. Dynamo's nodes have them too."""
    backward = node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
    module = _module_in(node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {})
    if backward:
        place = f" in the backward of {module}" if module else " in the backward"
    else:
        place = f" in {module}" if module else ""
    line = _line_in(node.meta.get("stack_trace") or "")
    return _one_line(f"{place} at {line}" if line else place)


def name_of(op: Any) -> str:
    return str(getattr(op, "overloadpacket", getattr(op, "__name__", op)))


def _describe(node: fx.Node) -> str:
    # AOTAutograd adds the write to an input by itself, so the model's line is that of the value.
    made = node.all_input_nodes[-1] if node.target is torch.ops.aten.copy_.default else node
    origin = name_of(node.meta.get("original_aten") or node.target) + place_of(made)
    was_saved = node.op == "placeholder" and "original_aten" in node.meta
    return f"the saved result of {origin}" if was_saved else origin


def _argument_behind(descriptor: Any, arguments: Sequence[str]) -> str | None:
    """AOTAutograd describes each placeholder. A DTensor's local tensor has the DTensor as its `base`."""
    while hasattr(descriptor, "base"):
        descriptor = descriptor.base
    match type(descriptor).__name__:
        case "PlainAOTInput" if descriptor.idx < len(arguments):
            return f"the input {arguments[descriptor.idx]}"
        case "TangentAOTInput":
            return "the gradient of a result"
    return None


def _module_in(stack: Mapping[str, tuple[str, type]]) -> str:
    """The innermost. One that is a global may serve every layer, so it says less than its caller."""
    sources = [source for source, _ in stack.values()]
    sources = [source for source in sources if not source.startswith("G[")] or sources
    return _path(sources[-1]) if sources else ""


@functools.lru_cache(1024)
def _path(source: str) -> str:
    """`L['self']._modules['layers']._modules['0']` is `layers.0`. A decorator has `self` as `args[0]`."""
    path = _MEMBER.sub(r".\2", _VARIABLE.sub(r"\1", source))
    return path.removeprefix("self.").removeprefix("args[0].")


@functools.lru_cache(1024)
def _line_in(stack_trace: str) -> str:
    """The innermost frame that is not PyTorch's own."""
    frames = _FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    return ":".join(frames[-1]) if frames else ""


def _one_line(text: str) -> str:
    """Spells out line breaks, a terminal's escapes, and bytes of a path that are no UTF-8."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
