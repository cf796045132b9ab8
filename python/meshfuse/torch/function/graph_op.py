"""A pass as one op of the graphs that torch.compile traces, which any backend can call."""

import ast
import functools
import hashlib
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch._prims_common import make_contiguous_strides_for

import meshfuse as mf
from meshfuse.torch.plain_memory import arrived
from meshfuse.torch.tensors import TORCH_DTYPES, Layout

if TYPE_CHECKING:
    from meshfuse.torch.function.passes import Pass

_OPERATORS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def _evaluate(size: mf.Size, sizes: Mapping[str, Any]) -> Any:
    """As `size.evaluate`, where dims may be symbolic. A size prints as `max(size.0 / 2 - 1, 0)` does."""
    if not any(isinstance(n, torch.SymInt) for n in sizes.values()):
        return size.evaluate(sizes)

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=constant):
                return sizes[constant] if isinstance(constant, str) else constant
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](value(operand))
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(ast.Name(function), operands):
                return _OPERATORS[function](*map(value, operands))
        raise mf.Error(f"torch.compile cannot keep the extent {size} symbolic")

    return value(ast.parse(re.sub(r"size\.\d+", r"'\g<0>'", repr(size)), mode="eval").body)


@dataclass(frozen=True)
class _Site:
    """What a graph cannot hold of one call of a pass."""

    callee: "Pass"
    dims: list[str]
    constant_scalars: dict[str, float]
    varying_scalars: list[str]  # they follow the op's inputs, as tensors on the host

    @functools.cached_property
    def outputs(self) -> list[mf.OutputDescription]:
        return self.callee.fusion.outputs

    def shape_of(self, output: mf.OutputDescription, sizes: Sequence[Any]) -> list[Any]:
        named, place = dict(zip(self.dims, sizes, strict=True)), self.callee.place
        if place.group is None:
            return [_evaluate(n, named) for n in output.shape]
        return self.callee.planner.output_piece(output.name, place.rank, named).shape

    def allocate(self, output: mf.OutputDescription, sizes: Sequence[Any]) -> torch.Tensor:
        dtype, device = TORCH_DTYPES[output.dtype], self.callee.place.device
        return torch.empty(self.shape_of(output, sizes), dtype=dtype, device=device)


# Like the graphs that name them, these last as long as the process.
_sites: dict[str, _Site] = {}


@functools.lru_cache(1024)
def _layouts(key: str, *sizes: int) -> dict[str, Layout]:
    """Row-major, as the graph was told."""
    shapes = {x.name: _sites[key].shape_of(x, sizes) for x in _sites[key].outputs if x.into is None}
    return {name: (shape, make_contiguous_strides_for(shape)) for name, shape in shapes.items()}


@torch.library.custom_op("meshfuse::run_pass", mutates_args=())
def _run_pass(key: str, operands: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
    site = _sites[key]
    names = site.callee.inputs
    inputs = dict(zip(names, operands, strict=False))
    scalars = {name: float(x) for name, x in zip(site.varying_scalars, operands[len(names) :], strict=True)}
    for target in (output.into for output in site.outputs if output.into is not None):
        inputs[target] = arrived(inputs[target]).clone(memory_format=torch.contiguous_format)
    dims = dict(zip(site.dims, sizes, strict=True))
    site.callee.record(dims)
    outputs = site.callee.calls(inputs, dims, site.constant_scalars | scalars, _layouts(key, *sizes))
    return [outputs[output.name] for output in site.outputs]


@_run_pass.register_fake
def _outputs_of_pass(key: str, operands: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
    return [_sites[key].allocate(output, sizes) for output in _sites[key].outputs]


def call_in_graph(
    callee: "Pass", inputs: Mapping[str, torch.Tensor], sizes: Mapping[str, Any], scalars: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    varying = {name: x for name, x in scalars.items() if isinstance(x, torch.SymFloat)}
    constant = {name: x for name, x in scalars.items() if name not in varying}
    site = _Site(callee, list(sizes), constant, list(varying))
    # Backends cache graphs on disk, so a key must not stand for other shapes in another process.
    shapes = [(x.dtype, x.shape, site.shape_of(x, list(sizes.values()))) for x in site.outputs]
    key = f"{len(_sites)}-{hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]}"
    _sites[key] = site

    # torch.compile keeps a float symbolic only where arithmetic with a tensor takes it.
    boxed = [torch.ones((), dtype=torch.float64, device="cpu") * x for x in varying.values()]
    results = _run_pass(key, [*inputs.values(), *boxed], list(sizes.values()))
    return {
        output.name: x if output.into is None else inputs[output.into].copy_(x)
        for output, x in zip(site.outputs, results, strict=True)
    }
