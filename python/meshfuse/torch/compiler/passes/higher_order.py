"""Ops that take a graph or a kernel as an argument. PyTorch alone would run such a graph op by op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.passes.regional_inductor import regional_inductor

from meshfuse.torch.compiler.debugging.cliffs import warn_once

# These only call their graphs, which are then compiled like any other.
_CALLERS = {"cond", "invoke_subgraph", "map_impl", "scan", "switch", "while_loop", "while_loop_stack_output"}
# Inductor writes the graphs of these into a kernel of its own.
_INDUCTORS = {"associative_scan", "flex_attention", "flex_attention_backward"}

_COPIES = "each tensor that it writes is copied first, and back again if it is an input"


def compile_higher_order_ops(
    module: fx.GraphModule, compile_body: Callable[[fx.GraphModule], fx.GraphModule]
) -> list[tuple[str, str]]:
    """Rewrites `module`, and returns the name of each such op with what became of it."""
    fates = []
    for number, node in enumerate(module.graph.nodes):
        if not isinstance(node.target, torch._ops.HigherOrderOperator):
            continue
        name, bodies = node.target.name(), _bodies_of(node, module)
        if name in _INDUCTORS:
            for x in (*bodies, node, *node.users):  # its users only unpack its results
                mark = {"compile_with_inductor": {"inductor_region": number}}
                x.meta["custom"] = x.meta.get("custom", {}) | mark
            fates.append((name, "Inductor compiles it"))
        elif name in _CALLERS:
            for body in bodies:
                _compile_in_place(module, str(body.target), compile_body)
            fates.append((name, "meshfuse compiles its graphs"))
        elif cliff := _cliff_of(node, name, bool(bodies)):
            warn_once(*cliff)
            fates.append(cliff)
    if any(name in _INDUCTORS for name, _ in fates):
        regional_inductor(module)
    return fates


def _bodies_of(node: fx.Node, module: fx.GraphModule) -> list[fx.Node]:
    attributes = [x for x in node.all_input_nodes if x.op == "get_attr"]
    return [x for x in attributes if isinstance(getattr(module, str(x.target), None), torch.nn.Module)]


def _cliff_of(node: fx.Node, name: str, has_body: bool) -> tuple[str, str] | None:
    if name.startswith("auto_functionalized"):
        return str(node.args[0]), _COPIES
    if name == "triton_kernel_wrapper_functional":
        from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

        index: Any = node.kwargs["kernel_idx"]
        kernel: Any = kernel_side_table.get_kernel(index)
        return f"the Triton kernel {kernel.fn.__name__}", _COPIES
    return (name, "PyTorch runs its graph op by op") if has_body else None


def _compile_in_place(
    module: fx.GraphModule, name: str, compile_body: Callable[[fx.GraphModule], fx.GraphModule]
) -> None:
    body = getattr(module, name)
    if not isinstance(body, _CompiledBody):  # several ops may share one
        setattr(module, name, _CompiledBody(compile_body(body)))


class _CompiledBody(torch.nn.Module):
    def __init__(self, compiled: fx.GraphModule) -> None:
        super().__init__()
        self.compiled = compiled

    def forward(self, *operands: Any) -> Any:
        return self.compiled.forward(list(operands))
