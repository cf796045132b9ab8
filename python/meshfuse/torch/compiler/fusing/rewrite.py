"""Writes the graph that runs: PyTorch's nodes as they were, and a call for each group."""

import operator
from collections import Counter
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.graph import _BoxedCodeGen
from torch.fx.proxy import GraphAppendingTracer

import meshfuse as mf
from meshfuse.torch.compiler.calls.fused_group import FusedGroup
from meshfuse.torch.compiler.fusing.grouping import Group, Step
from meshfuse.torch.compiler.fusing.program import Program
from meshfuse.torch.compiler.fusing.region import Region
from meshfuse.torch.compiler.fusing.roles import Role
from meshfuse.torch.compiler.graph.effects import views_to
from meshfuse.torch.compiler.graph.nodes import lie_alike
from meshfuse.torch.compiler.graph.sizes import Symbols, compute, expression_of
from meshfuse.torch.compiler.graph.traversal import after_operands
from meshfuse.torch.compiler.rules import UnsupportedError
from meshfuse.torch.tensors import reinterpret


def _strided(x: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    # A call that went back to PyTorch may give a tensor with no memory of its own, such as a batched one.
    is_plain = type(x) is torch.Tensor and torch._C._has_storage(x)
    view: torch.Tensor = reinterpret(x, shape, strides, 0) if is_plain else x.as_strided(shape, strides)
    return view


def _size(x: torch.Tensor, dim: int) -> int:
    return x.size(dim)


def _assert(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


# Each size that comes from data is read and checked by these, and PyTorch's dispatcher is most of their cost.
_WITHOUT_DISPATCH: dict[Any, Any] = {
    torch.ops.aten.sym_size.int: _size,
    torch.ops.aten._assert_scalar.default: _assert,
}


def _stands_for(view: fx.Node, base: fx.Node) -> bool:
    """Whether nothing could tell the two apart. The gradient of a weight is transposed twice."""
    return lie_alike(view, base) and all(len(x.users) == 1 for x in views_to(view)[:-1])


def rewrite(
    module: fx.GraphModule,
    steps: list[Step],
    roles: dict[fx.Node, Role],
    symbols: Symbols,
    handed_back: Counter[str],
) -> fx.GraphModule:
    writer = _Writer(roles, symbols, handed_back)
    for node in module.graph.find_nodes(op="placeholder"):
        writer.value(node)
    writer.read_symbols()
    for step in steps:
        if isinstance(step, Group):
            writer.call(step)
            continue
        writer.value(step)
        if step in symbols.makers or step.target is operator.getitem:
            writer.read_symbols()
        if isinstance(step.target, str) and step.op in ("get_attr", "call_module"):
            writer.attributes[step.target] = operator.attrgetter(step.target)(module)
    writer.graph.set_codegen(_BoxedCodeGen())  # so that each saved tensor goes after its last use
    compiled = fx.GraphModule(writer.attributes, writer.graph)
    vars(compiled).update(compiled.named_children())  # where Python finds them without `Module.__getattr__`
    return compiled


class _Writer:
    def __init__(self, roles: dict[fx.Node, Role], symbols: Symbols, handed_back: Counter[str]) -> None:
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self.roles = roles
        self.symbols = symbols
        self.values: dict[fx.Node, Any] = {}
        self.symbol_values: dict[sympy.Symbol, fx.Proxy] = {}
        self.programs: dict[Program, Program] = {}
        self.handed_back = handed_back
        self.bases: dict[fx.Node, fx.Node] = {}  # of the views
        for node in (x for x, role in roles.items() if role is Role.VIEW):
            self.bases[node] = self.bases.get(node.all_input_nodes[0], node.all_input_nodes[0])
        self.as_traced: set[fx.Node] = set()  # outputs of groups, which have the strides that PyTorch traced

    def read_symbols(self) -> None:
        """Reads each as soon as it is known, so that no tensor is kept for its shape alone."""
        tracer = GraphAppendingTracer(self.graph)
        for symbol, source in self.symbols.sources.items():
            if symbol in self.symbol_values or source.node not in self.values:
                continue
            node = self.values[source.node]
            if source.dim is not None:
                node = self.graph.call_method("size", (node, source.dim))
            self.symbol_values[symbol] = fx.Proxy(node, tracer)

    def value(self, node: fx.Node) -> Any:
        """Views and sizes are written when they are first asked for."""
        for x in [] if node in self.values else after_operands([node], self.unwritten_operands):
            if self.roles[x] is Role.SIZE:
                self.values[x] = self.size(x.meta["val"])
            elif (base := self.strided_base(x)) and _stands_for(x, base):
                self.values[x] = self.values[base]
            elif base:
                layout = [
                    tuple(map(self.size, sizes)) for sizes in (x.meta["val"].shape, x.meta["val"].stride())
                ]
                self.values[x] = self.graph.call_function(_strided, (self.values[base], *layout))
            else:
                copy = self.values[x] = self.graph.node_copy(x, self.values.__getitem__)
                copy.target = _WITHOUT_DISPATCH.get(copy.target, copy.target)
        return self.values[node]

    def unwritten_operands(self, node: fx.Node) -> list[fx.Node]:
        if self.roles[node] is Role.SIZE or self.strided_base(node):
            return []
        return [x for x in node.all_input_nodes if x not in self.values]

    def size(self, traced: int | torch.SymInt) -> Any:
        size = compute(expression_of(traced), self.symbol_values.__getitem__)
        return size.node if isinstance(size, fx.Proxy) else size

    def strided_base(self, node: fx.Node) -> fx.Node | None:
        """The tensor of which one call makes this view, in less time than its chain of ops takes."""
        base, view = self.bases.get(node), node.meta.get("val")
        if base not in self.as_traced or not isinstance(view, torch.Tensor):
            return None
        whole = base.meta["val"]
        sizes = map(expression_of, (*view.shape, *view.stride()))
        is_known = all(
            self.symbols.can_compute(n) and n.free_symbols <= self.symbol_values.keys() for n in sizes
        )
        starts_there = statically_known_true(view.storage_offset() == whole.storage_offset())
        return base if is_known and starts_there and view.dtype == whole.dtype else None

    def call(self, group: Group) -> None:
        region = Region.of(group, self.roles)
        try:
            fused = FusedGroup(region, self.symbols, self.programs, self.handed_back)
        except (
            UnsupportedError,
            mf.Error,
        ) as refusal:  # each op fits meshfuse's limits, but not all together
            group.refusal = str(refusal)
            for node in group.members:
                self.value(node)
            return
        name = f"fusion{len(self.attributes)}"
        self.attributes[name] = fused

        sizes = tuple(self.symbol_values[symbol].node for symbol in fused.dims.values())
        scalars = tuple(map(self.value, fused.scalars.values()))
        # In a statement of its own, after which the graph's code drops the tensors that only the group needs.
        inputs = self.graph.call_function(list, (tuple(map(self.value, fused.inputs.values())),))
        results = self.graph.call_module(name, (sizes, scalars, inputs))
        for i, node in enumerate(group.outputs):
            self.values[node] = self.graph.call_function(operator.getitem, (results, i))
        self.as_traced.update(group.outputs)
        for node in region.writes:
            self.values[node] = self.values[node.all_input_nodes[0]]
