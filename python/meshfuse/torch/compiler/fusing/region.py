"""The nodes that one fusion stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from meshfuse.torch.compiler.fusing.grouping import Group
from meshfuse.torch.compiler.fusing.roles import Role
from meshfuse.torch.compiler.fusing.translation import Translation, operands_of
from meshfuse.torch.compiler.graph.effects import is_write
from meshfuse.torch.compiler.graph.nodes import results_of
from meshfuse.torch.compiler.graph.sizes import Symbols, compute, expression_of
from meshfuse.torch.compiler.graph.traversal import after_operands


@dataclass(frozen=True)
class Region:
    device: torch.device
    nodes: list[fx.Node]  # each after its operands
    outputs: list[fx.Node]  # the new tensors that a call returns
    writes: list[fx.Node]  # each is a `copy_` to one of the graph's inputs
    external: frozenset[fx.Node]  # steps of the fusion that call PyTorch's op

    @staticmethod
    def of(group: Group, roles: Mapping[fx.Node, Role]) -> "Region":
        """The members keep their order, on which the lives of tensors depend. Each view comes when needed."""

        def free_operands(node: fx.Node) -> list[fx.Node]:
            return [x for x in operands_of(node) if roles[x] in (Role.VIEW, Role.FACTORY)]

        return Region(
            results_of(group.members[0])[0].device,
            after_operands(group.members, free_operands),
            group.outputs,
            [x for x in group.members if is_write(x)],
            frozenset(x for x in group.members if roles[x] is Role.EXTERNAL),
        )

    def translate(self, symbols: Symbols, examples: Mapping[sympy.Symbol, int]) -> Translation:
        return Translation(self.nodes, self.device, symbols, examples, self.external)

    def run_in_pytorch(
        self, arguments: Mapping[fx.Node, Any], symbols: Mapping[sympy.Symbol, int]
    ) -> list[torch.Tensor]:
        """Runs the nodes one by one. `arguments` has the tensors and numbers that come from outside."""
        values = dict(arguments)
        outputs = set(self.outputs)
        last_reader = {x: node for node in self.nodes for x in operands_of(node) if x not in outputs}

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
        return [_with_strides(values[x], [evaluate(n) for n in x.meta["val"].stride()]) for x in self.outputs]


def _with_strides(x: torch.Tensor, strides: list[int]) -> torch.Tensor:
    """The graph views a group's outputs by their traced strides. A batch may hide others, so it is copied."""
    if torch._C._has_storage(x) and list(x.stride()) == strides:
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)
