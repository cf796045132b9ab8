"""Python functions as fusions that take tensors and DTensors."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

import meshfuse as mf
from meshfuse.torch.placements import declare_mesh, group_of, nearest_placements, sharding_of
from meshfuse.torch.process_group import connect
from meshfuse.torch.tensors import dtype_of, open_device, run

Body = Callable[..., mf.Tensor | Sequence[mf.Tensor]]
Placements = Sequence[Placement] | None


class _Call:
    """A call's arguments, sorted into what the program depends on and what it is merely given."""

    def __init__(self, arguments: dict[str, Any], dynamic: bool) -> None:
        self.arguments = arguments
        self.tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        self.scalars = {name: x for name, x in arguments.items() if isinstance(x, float)}
        if not self.tensors:
            raise mf.Error("a fusion needs a tensor argument, to tell its device")
        self.device = next(iter(self.tensors.values())).device
        self.mesh = self._common_mesh()
        # Equal extents share a dim. 0 and 1 stay constant, since they change what broadcasts.
        extents = [n for x in self.tensors.values() for n in x.shape if dynamic and n > 1]
        self.dim_names = {n: f"size.{i}" for i, n in enumerate(dict.fromkeys(extents))}
        self.sizes = {name: n for n, name in self.dim_names.items()}

    def _common_mesh(self) -> DeviceMesh | None:
        meshes = {name: x.device_mesh for name, x in self.tensors.items() if isinstance(x, DTensor)}
        meshes |= {name: x for name, x in self.arguments.items() if isinstance(x, DeviceMesh)}
        if not meshes:
            return None
        first, mesh = next(iter(meshes.items()))
        for name, other in meshes.items():
            if other != mesh:
                raise mf.Error(f"'{first}' is on {mesh} and '{name}' on {other}; a call takes one mesh")
        for name, x in self.tensors.items():
            if name not in meshes and x.ndim > 0:
                raise mf.Error(f"'{name}' must be a DTensor, since '{first}' is on a mesh")
        return mesh

    def key(self) -> Hashable:
        return (self.device, self.mesh, *map(self._key_of, self.arguments.values()))

    def _key_of(self, x: Any) -> object:
        if isinstance(x, torch.Tensor):
            placements = x.placements if isinstance(x, DTensor) else None
            return x.dtype, tuple(self.dim_names.get(n, n) for n in x.shape), placements
        if isinstance(x, list | tuple):
            if any(isinstance(item, torch.Tensor) for item in x):
                raise mf.Error("each tensor must be an argument of its own, not an item of a list")
            return tuple(map(repr, x))
        return "scalar" if isinstance(x, float) else (type(x), x)


@dataclass
class _Program:
    executor: mf.Executor
    placements: list[Placements]
    shapes: list[list[mf.Size]]
    returns_one: bool


class FusedFunction:
    """Builds a program for each combination of dtypes, shapes, placements and constants that it meets."""

    def __init__(
        self, body: Body, placements: Sequence[Placements], into: Sequence[str | None], dynamic: bool
    ) -> None:
        functools.update_wrapper(self, body)
        self._body = body
        self._signature = inspect.signature(body)
        self._placements = placements
        self._into = into
        self._dynamic = dynamic
        self._programs: dict[Hashable, _Program] = {}

    def executor(self, *args: Any, **kwargs: Any) -> mf.Executor:
        """The executor that a call with these arguments uses; its planner describes the steps."""
        return self._program(self._read(args, kwargs)).executor

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._read(args, kwargs)
        program = self._program(call)
        pieces = {name: x.to_local() if isinstance(x, DTensor) else x for name, x in call.tensors.items()}
        outputs = run(program.executor, pieces, sizes=call.sizes, scalars=call.scalars)
        results = []
        for i, piece in enumerate(outputs.values()):
            if self._into and (name := self._into[i]):
                torch.autograd.graph.increment_version(call.tensors[name])
                results.append(call.tensors[name])
            elif call.mesh is None:
                results.append(piece)
            else:
                shape = torch.Size(n.evaluate(call.sizes) for n in program.shapes[i])
                stride = make_contiguous_strides_for(shape)
                results.append(
                    DTensor.from_local(piece, call.mesh, program.placements[i], shape=shape, stride=stride)
                )
        return results[0] if program.returns_one else tuple(results)

    def _read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Call:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return _Call(bound.arguments, self._dynamic)

    def _program(self, call: _Call) -> _Program:
        key = call.key()
        if key not in self._programs:
            self._programs[key] = self._build(call)
        return self._programs[key]

    def _build(self, call: _Call) -> _Program:
        fusion, returns_one = self._trace(call, self._placements)
        shapes = [output.shape for output in fusion.outputs]
        placements = list(self._placements) or [None] * len(shapes)
        if call.mesh is None:
            return _Program(mf.Executor(fusion, open_device(call.device)), placements, shapes, returns_one)

        # The compiler's choices are pinned: they must suit DTensor, and must not change with the sizes.
        planner = mf.Planner(fusion)
        for i, output in enumerate(fusion.outputs):
            if placements[i] is None and output.into is None:
                placements[i] = nearest_placements(
                    planner.output_piece(output.name).placement, call.mesh.ndim
                )
        fusion, _ = self._trace(call, placements)
        executor = mf.Executor(fusion, connect(call.device, group_of(call.mesh)))
        return _Program(executor, placements, shapes, returns_one)

    def _trace(self, call: _Call, placements: Sequence[Placements]) -> tuple[mf.Fusion, bool]:
        fusion = mf.Fusion()
        mesh = None if call.mesh is None else declare_mesh(fusion, call.mesh)
        values = _declare_arguments(fusion, mesh, call)
        bound = inspect.BoundArguments(self._signature, values)
        returned = self._body(*bound.args, **bound.kwargs)
        results = [returned] if isinstance(returned, mf.Tensor) else returned
        for option, entries in (("placements", placements), ("into", self._into)):
            if entries and len(entries) != len(results):
                raise mf.Error(
                    f"{option} needs an entry for each of {len(results)} results, and has {len(entries)}"
                )
        for i, result in enumerate(results):
            target = self._into[i] if self._into else None
            if target is not None and target not in call.tensors:
                raise mf.Error(f"into names '{target}', which is not a tensor argument")
            placed = placements[i] if placements else None
            _declare_result(fusion, mesh, f"result{i}", result, placed, values[target] if target else None)
        return fusion, isinstance(returned, mf.Tensor)


def _declare_arguments(fusion: mf.Fusion, mesh: mf.Mesh | None, call: _Call) -> dict[str, Any]:
    dims = {n: fusion.dim(name, n) for n, name in call.dim_names.items()}
    values = {name: mesh if isinstance(x, DeviceMesh) else x for name, x in call.arguments.items()}
    values |= {name: fusion.scalar(name, x) for name, x in call.scalars.items()}
    for name, x in call.tensors.items():
        shape: list[mf.Size | int] = [dims.get(n, n) for n in x.shape]
        if mesh is None or not isinstance(x, DTensor):
            values[name] = fusion.input(name, dtype_of(x.dtype), shape)
            continue
        sharding = sharding_of(f"'{name}'", x.placements, mesh, x.ndim)
        total = fusion.input(name, dtype_of(x.dtype), shape, shard=sharding.shard, partial=sharding.partial)
        values[name] = total if sharding.averaged == 1 else total / sharding.averaged
    return values


def _declare_result(
    fusion: mf.Fusion,
    mesh: mf.Mesh | None,
    name: str,
    result: mf.Tensor,
    placed: Placements,
    into: mf.Tensor | None,
) -> None:
    if mesh is None or placed is None:
        fusion.output(name, result, into=into)
        return
    sharding = sharding_of(name, placed, mesh, result.rank)
    total = result if sharding.averaged == 1 else result * sharding.averaged
    # DTensor takes a piece's memory order to be that of the whole.
    order = [] if into is not None else list(range(result.rank))
    fusion.output(name, total, shard=sharding.shard, partial=sharding.partial, order=order, into=into)


@overload
def fusion(body: Body, /) -> FusedFunction: ...
@overload
def fusion(
    *, placements: Sequence[Placements] = (), into: Sequence[str | None] = (), dynamic: bool = False
) -> Callable[[Body], FusedFunction]: ...
def fusion(
    body: Body | None = None,
    /,
    *,
    placements: Sequence[Placements] = (),
    into: Sequence[str | None] = (),
    dynamic: bool = False,
) -> FusedFunction | Callable[[Body], FusedFunction]:
    """Turns a function of meshfuse tensors into one of PyTorch tensors or DTensors.

    Floats become run-time scalars and a DeviceMesh a Mesh; other arguments are constants.

    placements: for each result, its DTensor placements, or None to let the compiler choose.
    into: for each result, the argument that it overwrites, or None.
    dynamic: makes extents symbolic, so that one program serves many shapes.
    """

    def wrap(body: Body) -> FusedFunction:
        return FusedFunction(body, placements, into, dynamic)

    return wrap if body is None else wrap(body)
