"""The nodes that one fusion stands for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from meshfuse.torch.compiler.sizes import compute, expression_of
from meshfuse.torch.compiler.translation import operands_of, results_of
from meshfuse.torch.compiler.traversal import after_operands


@dataclass(frozen=True)
class Region:
    device: torch.device
    nodes: list[fx.Node]  # each after its operands
    outputs: list[fx.Node]

    @staticmethod
    def computing(outputs: list[fx.Node], is_inside: Callable[[fx.Node], bool]) -> "Region":
        nodes = after_operands(outputs, lambda node: filter(is_inside, operands_of(node)))
        return Region(results_of(outputs[0])[0].device, nodes, outputs)

    def run_in_pytorch(
        self, arguments: Mapping[fx.Node, Any], symbols: Mapping[sympy.Symbol, int]
    ) -> list[torch.Tensor]:
        """Runs the nodes one by one. `arguments` has the tensors and numbers that come from outside."""
        values = dict(arguments)
        last_reader = {x: node for node in self.nodes for x in operands_of(node) if x not in self.outputs}

        def evaluate(size: int | torch.SymInt) -> Any:
            return compute(expression_of(size), symbols.__getitem__)

        for node in self.nodes:
            operands = {x: values[x] if x in values else evaluate(x.meta["val"]) for x in operands_of(node)}
            # The tensor of a `full_like` is not read, so it may never have been computed.
            for x in set(node.all_input_nodes) - operands.keys():
                (like,) = results_of(node)
                shape, strides = ([evaluate(n) for n in sizes] for sizes in (like.shape, like.stride()))
                operands[x] = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
            op: Any = node.target
            args: Any = fx.map_arg(node.args, operands.get)
            kwargs: Any = fx.map_arg(node.kwargs, operands.get)
            values[node] = op(*args, **kwargs)
            for x in operands:
                if last_reader.get(x) is node:
                    values.pop(x, None)
        return [values[x] for x in self.outputs]
