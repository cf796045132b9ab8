"""Writes the graph that runs: PyTorch's nodes as they were, and a call for each group."""

import operator
from collections.abc import Hashable
from typing import Any

import sympy
from torch import fx
from torch.fx.graph import _BoxedCodeGen
from torch.fx.proxy import GraphAppendingTracer

from meshfuse.torch.compiler.fused_group import FusedGroup
from meshfuse.torch.compiler.grouping import Group, Step
from meshfuse.torch.compiler.roles import Role
from meshfuse.torch.compiler.sizes import Symbols, compute, expression_of
from meshfuse.torch.compiler.translation import Translation


def rewrite(
    module: fx.GraphModule, steps: list[Step], roles: dict[fx.Node, Role], symbols: Symbols
) -> fx.GraphModule:
    writer = _Writer(roles, symbols)
    for node in module.graph.find_nodes(op="placeholder"):
        writer.value(node)
    writer.read_symbols()
    for step in steps:
        if isinstance(step, Group):
            writer.call(step)
            continue
        writer.value(step)
        if isinstance(step.target, str) and step.op in ("get_attr", "call_module"):
            writer.attributes[step.target] = operator.attrgetter(step.target)(module)
    writer.graph.set_codegen(_BoxedCodeGen())  # so that each saved tensor goes after its last use
    return fx.GraphModule(writer.attributes, writer.graph)


class _Writer:
    def __init__(self, roles: dict[fx.Node, Role], symbols: Symbols) -> None:
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self.roles = roles
        self.symbols = symbols
        self.values: dict[fx.Node, Any] = {}
        self.symbol_values: dict[sympy.Symbol, fx.Proxy] = {}
        self.group_names: dict[Hashable, str] = {}

    def read_symbols(self) -> None:
        """Comes first, so that no tensor is kept for its shape alone."""
        tracer = GraphAppendingTracer(self.graph)
        for symbol, source in self.symbols.sources.items():
            node = self.values[source.placeholder]
            if source.dim is not None:
                node = self.graph.call_method("size", (node, source.dim))
            self.symbol_values[symbol] = fx.Proxy(node, tracer)

    def value(self, node: fx.Node) -> Any:
        """Views and sizes are written when they are first asked for."""
        if node in self.values:
            return self.values[node]
        if self.roles[node] is Role.SIZE:
            size = compute(expression_of(node.meta["val"]), self.symbol_values.__getitem__)
            self.values[node] = size.node if isinstance(size, fx.Proxy) else size
        else:
            self.values[node] = self.graph.node_copy(node, self.value)
        return self.values[node]

    def call(self, group: Group) -> None:
        members = set(group.members)
        translation = Translation(
            self.symbols, group.device, lambda x: x in members or self.roles[x] in (Role.VIEW, Role.FACTORY)
        )
        for node in group.members:
            translation.value(node)
        fused = FusedGroup(translation, group.outputs)
        name = self.group_names.setdefault(fused.key(), f"fusion{len(self.group_names)}")
        self.attributes.setdefault(name, fused)

        sizes = {name: self.symbol_values[symbol].node for name, symbol in translation.dims.items()}
        scalars = {name: self.value(x) for name, x in translation.scalars.items()}
        inputs = {name: self.value(x) for name, x in translation.inputs.items()}
        results = self.graph.call_module(name, (sizes, scalars, inputs))
        for i, node in enumerate(group.outputs):
            self.values[node] = self.graph.call_function(operator.getitem, (results, i))
