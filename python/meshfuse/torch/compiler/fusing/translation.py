"""Builds a fusion from nodes of an ATen graph."""

import operator
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import fx

import meshfuse as mf
from meshfuse.torch.compiler.collectives.ranks import Ranks
from meshfuse.torch.compiler.fusing.external_step import ExternalStep
from meshfuse.torch.compiler.graph.nodes import is_strided, results_of
from meshfuse.torch.compiler.graph.origin import origin_of
from meshfuse.torch.compiler.graph.sizes import UNKNOWN_SIZE, Symbols, check_64_bits, compute, expression_of
from meshfuse.torch.compiler.rules import RULES, Kind, Result, UnsupportedError
from meshfuse.torch.compiler.rules.rounding import cast_as_pytorch
from meshfuse.torch.tensors import dtype_of


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The nodes whose values a fusion needs for this one: `full_like` does not read its tensor."""
    rule = RULES.get(node.target)
    return [x for x in node.all_input_nodes if not (rule and rule.kind is Kind.FACTORY and results_of(x))]


def is_fused_view(node: fx.Node) -> bool:
    op = (node.all_input_nodes[0] if node.target is operator.getitem else node).target
    return op in RULES and RULES[op].kind is Kind.VIEW


def _is_extent(parameter: torch.Argument) -> bool:
    """ATen declares a size, or a position in a dim, as an int. A number to compute with is a Scalar."""
    kind: Any = parameter.type
    if isinstance(kind, torch.OptionalType | torch.ListType):
        kind = kind.getElementType()
    return isinstance(kind, torch.IntType | torch.SymIntType)


class Translation:
    """A fusion that computes `nodes`, each listed after its operands, and takes the rest as arguments.

    `examples` has the symbols' values that the fusion is built for. The nodes in `external` become steps
    that call PyTorch's op. To go on with a `fusion` that exists, `given` has the nodes that it holds already.
    """

    def __init__(
        self,
        nodes: Iterable[fx.Node],
        device: torch.device,
        symbols: Symbols,
        examples: Mapping[sympy.Symbol, int],
        external: Collection[fx.Node] = (),
        *,
        fusion: mf.Fusion | None = None,
        given: Mapping[fx.Node, mf.Tensor] | None = None,
    ) -> None:
        self.fusion = fusion or mf.Fusion()
        self.device = device
        # By the names that they have in the fusion.
        self.inputs: dict[str, fx.Node] = {}
        self.scalars: dict[str, fx.Node] = {}
        self.dims: dict[str, sympy.Symbol] = {}
        # A dim is never negative, but a symbol may be, as in `x[:n]`. It is then -1 times its dim.
        self.signs: dict[str, int] = {}
        self._symbols = symbols
        self._examples = examples
        self._values: dict[fx.Node | sympy.Symbol, Any] = {**(given or {})}
        # What the external steps do, which the fusion's text does not tell.
        self.external_steps: list[Hashable] = []
        self._external = external
        self.ranks: Ranks | None = None  # set where it has collectives
        self._axis: mf.MeshAxis | None = None
        self._origin = ""  # of the node that is being built
        self._computed: set[fx.Node] = set()
        for node in nodes:
            self.add(node)

    def add(self, node: fx.Node) -> None:
        try:
            self._values[node] = self._apply(node)
        except Exception as error:
            error.add_note(f"The op is {origin_of(node)}")
            raise
        self._computed.add(node)

    def value(self, node: fx.Node) -> Any:
        if node not in self._values:
            self.fusion.set_origin(origin_of(node))
            self._values[node] = self._declare(node)
            self.fusion.set_origin(self._origin)
        return self._values[node]

    def base_of(self, node: fx.Node) -> fx.Node:
        """The tensor that `node` is a view of, as far back as this fusion has the views."""
        while node in self._computed and is_fused_view(node):
            node = node.all_input_nodes[0]
        return node

    def sizes(self, sizes: Iterable[int | torch.SymInt]) -> list[mf.Size]:
        # Multiplying makes a Size of a plain int too.
        return [mf.Size(1) * self._size(size) for size in sizes]

    def _size(self, size: int | torch.SymInt) -> mf.Size | int:
        if type(size) is int and abs(size) < 2**63:  # as most are, and sympy is slow
            return size
        expression = expression_of(size)
        if not self._symbols.can_compute(expression):
            raise UnsupportedError(UNKNOWN_SIZE)
        result: mf.Size | int = compute(expression, self._dim)
        return result

    def _dim(self, symbol: sympy.Symbol) -> Any:
        if symbol not in self._values:
            name = f"n{len(self.dims)}"
            self.dims[name] = symbol
            example = self._examples[symbol]
            check_64_bits(example)
            self.signs[name] = -1 if example < 0 else 1
            self._values[symbol] = self.signs[name] * self.fusion.dim(name, abs(example))
        return self._values[symbol]

    def _declare(self, node: fx.Node) -> mf.Tensor:
        value = node.meta.get("val")
        if isinstance(value, torch.SymFloat | float):
            return self._scalar(node, 0.0)
        if isinstance(value, torch.SymBool | bool):
            return self._scalar(node, False)
        # Python computes it, so it may be negative, and the steps to it may pass 64 bits.
        if isinstance(value, torch.SymInt | int):
            return self._scalar(node, 0)
        if not is_strided(value):
            raise UnsupportedError("an operand is neither a number nor a dense tensor")
        if value.device == self.device:
            name = f"x{len(self.inputs)}"
            self.inputs[name] = node
            shape, strides = self.sizes(value.shape), self._traced_strides(value)
            return self.fusion.input(name, dtype_of(value.dtype), shape, strides=strides)
        if value.device.type == "cpu" and value.ndim == 0:
            return mf.cast(self._scalar(node, 0.0 if value.is_floating_point() else 0), dtype_of(value.dtype))
        raise UnsupportedError("an operand is on another device")

    def _traced_strides(self, x: torch.Tensor) -> list[mf.Size]:
        """For planning without data, and not worth a dim of their own. A call takes any strides."""
        strides = [expression_of(n) for n in x.stride()]
        known = all(self._symbols.can_compute(n) and n.free_symbols <= self._values.keys() for n in strides)
        return self.sizes(x.stride()) if known else []

    def _scalar(self, node: fx.Node, default: float) -> mf.Tensor:
        name = f"a{len(self.scalars)}"
        self.scalars[name] = node
        return self.fusion.scalar(name, default)

    def _arguments(self, node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
        read = set(operands_of(node))

        def extent(x: fx.Node) -> Any:
            return self._size(x.meta["val"])

        def operand(x: fx.Node) -> Any:
            return self.value(x) if x in read else None

        def convert(parameter: torch.Argument, argument: Any) -> Any:
            return fx.map_arg(argument, extent if _is_extent(parameter) else operand)

        op: Any = node.target
        parameters = {parameter.name: parameter for parameter in op._schema.arguments}
        return (
            [convert(parameter, x) for parameter, x in zip(parameters.values(), node.args, strict=False)],
            {name: convert(parameters[name], x) for name, x in node.kwargs.items()},
        )

    def _apply(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            return self.value(node.all_input_nodes[0])[node.args[1]]
        self._origin = origin_of(node)
        self.fusion.set_origin(self._origin)
        if node in self._external:
            step = ExternalStep(node, self)
            self.external_steps.append(step.key())
            return step.results
        args, kwargs = self._arguments(node)
        given = [*args, *kwargs.values()]
        if any(isinstance(x, complex) or (isinstance(x, int) and not -(2**63) <= x < 2**63) for x in given):
            raise UnsupportedError("a number is complex, or past 64 bits")
        if kwargs.get("pin_memory"):
            raise UnsupportedError("the result is in pinned memory")

        if self.ranks is None and "ranks" in node.meta:
            self.ranks = node.meta["ranks"]
            self._axis = self.fusion.mesh({"ranks": node.meta["ranks"].size})["ranks"]

        expected = results_of(node)
        dtype, shape = dtype_of(expected[0].dtype), self.sizes(expected[0].shape)
        result = Result(self.fusion, self.device, dtype, shape, self._axis)
        built = RULES[node.target].build(result, *args, **kwargs)
        if isinstance(built, mf.Tensor):
            return self._conform(node, built, expected[0])
        return [self._conform(node, x, like) for x, like in zip(built, expected, strict=True)]

    def _conform(self, node: fx.Node, x: mf.Tensor, like: torch.Tensor) -> mf.Tensor:
        """Rounds once to PyTorch's dtype, which lets rules work in a wider one."""
        got, wanted = ([n.evaluate() for n in shape] for shape in (x.shape, self.sizes(like.shape)))
        if got != wanted:
            raise mf.InternalError(f"{node.format_node()} has shape {got}, where PyTorch has {wanted}")
        dtype = dtype_of(like.dtype)
        return x if x.dtype == dtype and not x.is_number else cast_as_pytorch(x, dtype, self.device)
