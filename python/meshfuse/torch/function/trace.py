"""Runs a fused function's body, and declares what goes into its fusion and what comes out."""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.utils import _pytree as pytree

import meshfuse as mf
from meshfuse.torch.function.call import Call, Placements, example_of
from meshfuse.torch.placements import Sharding, declare_mesh, sharding_of
from meshfuse.torch.plain_memory import arrived
from meshfuse.torch.tensors import dtype_of

SEED = "random seed"

_current: contextvars.ContextVar["Trace | None"] = contextvars.ContextVar("trace", default=None)


def current_trace(user: str) -> "Trace":
    trace = _current.get()
    if trace is None:
        raise mf.Error(f"{user} works only inside the body of a meshfuse.torch.fusion")
    return trace


def cotangent_of(result: str) -> str:
    return f"cotangent of {result}"


def gradient_of(argument: str) -> str:
    return f"gradient of {argument}"


@dataclass(frozen=True)
class Port:
    """An input or output of the fusion that is a DTensor to the caller."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: Sequence[mf.Size | int]
    sharding: Sharding

    def piece_of(self, x: DTensor) -> torch.Tensor:
        if x.placements != self.placements:  # autograd gives a cotangent in any placements
            x = x.redistribute(self.mesh, self.placements)
        return self.sharding.fold(arrived(x.to_local()))

    def tensor_of(self, piece: torch.Tensor, sizes: Mapping[str, Any]) -> DTensor:
        shape = torch.Size(n if isinstance(n, int) else n.evaluate(sizes) for n in self.shape)
        local, stride = self.sharding.unfold(piece), make_contiguous_strides_for(shape)
        return DTensor.from_local(local, self.mesh, self.placements, shape=shape, stride=stride)

    def for_gradient(self) -> "Port":
        """Each addend of a sum has the gradient of the whole, so that is replicated."""
        placements = tuple(Replicate() if x.is_partial() else x for x in self.placements)
        return replace(self, placements=placements, sharding=replace(self.sharding, partial=[], averaged=1))

    def folded(self, x: mf.Tensor) -> mf.Tensor:
        return mf.reshape(x, self.sharding.shape) if self.sharding.folded else x


class Trace:
    """A call's fusion. Its results are the outputs `result0`, `result1` and so on."""

    def __init__(self, call: Call, body: Callable[[dict[str, Any]], Any]) -> None:
        self.fusion = mf.Fusion()
        self.ports: dict[str, Port] = {}
        self.overwrites: dict[str, str] = {}  # by result, the argument
        self.random_streams = 0
        self._device_mesh = call.mesh
        self._mesh = None if call.mesh is None else declare_mesh(self.fusion, call.mesh)
        self._inputs: dict[str, mf.Tensor] = {}

        # What the body is called with.
        self._values: dict[str, Any] = {
            name: self._mesh if isinstance(x, DeviceMesh) else x for name, x in call.constants.items()
        }
        for name, number in call.scalars.items():
            self._values[name] = self.fusion.scalar(name, number if isinstance(number, float) else 0.0)
        dims = {name: self.fusion.dim(name, example_of(n)) for name, n in call.sizes.items()}
        for name, x in call.tensors.items():
            shape = [dims[n] if isinstance(n, str) else n for n in call.shapes[name]]
            self._values[name] = self._add_argument(name, x, shape)

        token = _current.set(self)
        try:
            returned = body(call.leaves.arguments_with(self._values))
        finally:
            _current.reset(token)
        returned = tuple(returned) if type(returned) is list else returned
        leaves, self._spec = pytree.tree_flatten_with_path(returned)
        self.results: dict[str, mf.Tensor] = {}
        self.paths: dict[str, pytree.KeyPath] = {}  # by result, where it lies in what the body returned
        self._leaves: list[tuple[str, Any]] = []  # with an empty name where it is no tensor
        for path, x in leaves:
            if isinstance(x, mf.Size | torch.Tensor):
                raise mf.Error(f"a fused function must return tensors of its fusion, and returned {x!r}")
            name = f"result{len(self.results)}" if isinstance(x, mf.Tensor) else ""
            self._leaves.append((name, x))
            if name:
                self.results[name], self.paths[name] = x, path

    def returned(self, results: Mapping[str, torch.Tensor]) -> Any:
        """What the body returned, with these in place of its tensors."""
        return pytree.tree_unflatten([results[name] if name else x for name, x in self._leaves], self._spec)

    def _port(self, label: str, placements: Sequence[Placement], shape: Sequence[mf.Size | int]) -> Port:
        assert self._device_mesh is not None and self._mesh is not None
        sharding = sharding_of(label, placements, self._mesh, shape)
        return Port(self._device_mesh, tuple(placements), shape, sharding)

    def _add_input(self, name: str, dtype: mf.DType, shape: Sequence[mf.Size | int]) -> mf.Tensor:
        if name not in self.ports:
            return self.fusion.input(name, dtype, shape)
        sharding = self.ports[name].sharding
        return self.fusion.input(name, dtype, sharding.shape, shard=sharding.shard, partial=sharding.partial)

    def _add_argument(self, name: str, x: torch.Tensor, shape: list[mf.Size | int]) -> mf.Tensor:
        if isinstance(x, DTensor):
            self.ports[name] = self._port(f"'{name}'", x.placements, shape)
        total = self._inputs[name] = self._add_input(name, dtype_of(x.dtype), shape)
        if name not in self.ports:
            return total
        sharding = self.ports[name].sharding
        total = mf.reshape(total, shape) if sharding.folded else total
        return total if sharding.averaged == 1 else total / sharding.averaged

    def next_random_stream(self) -> tuple[mf.Tensor, int]:
        """A seed and a stream. Ranks' generators may differ, so the first rank's seed is added to zeros."""
        if SEED not in self._inputs:
            axes = [] if self._mesh is None else self._mesh.axes
            self._inputs[SEED] = self.fusion.input(SEED, mf.DType.I64, [], partial=axes)
        self.random_streams += 1
        return self._inputs[SEED], self.random_streams - 1

    def _add_output(self, name: str, x: mf.Tensor, into: mf.Tensor | None = None) -> None:
        port = self.ports[name]
        total = port.folded(x if port.sharding.averaged == 1 else x * port.sharding.averaged)
        # DTensor takes a piece's memory order to be that of the whole.
        order = [] if into is not None else list(range(total.rank))
        self.fusion.output(
            name, total, shard=port.sharding.shard, partial=port.sharding.partial, order=order, into=into
        )

    def add_result(self, name: str, placed: Placements, target: str | None) -> None:
        """With neither placements nor a target, the compiler chooses how it lies."""
        result = self.results[name]
        if target is not None:
            if target not in self._inputs:
                raise mf.Error(f"into names '{target}', which is not a tensor argument")
            self.overwrites[name] = target
        into = None if target is None else self._inputs[target]
        held = None if target is None else self.ports.get(target)
        port = held if self._mesh is None or placed is None else self._port(name, placed, result.shape)
        if port is None:
            self.fusion.output(name, result, into=into)
            return
        if held is not None and held.sharding.averaged != port.sharding.averaged:
            raise mf.Error(f"{name} overwrites '{target}', so it must have its placements, and not {placed}")
        if held is not None and held.sharding.folded and repr(result.shape) != repr(held.shape):
            raise mf.Error(f"{name} has the shape {result.shape}, so it cannot overwrite '{target}'")
        self.ports[name] = port
        self._add_output(name, result, into)

    def add_gradients(self, arguments: Sequence[str]) -> list[str]:
        """Adds an output for each gradient. Returns the new inputs, a cotangent for each floating result."""
        cotangents, pairs = [], []
        for name, result in self.results.items():
            if not mf.is_floating(result.dtype) or result.is_number:
                continue
            if name in self.ports:
                self.ports[cotangent_of(name)] = self.ports[name].for_gradient()
                result = self.ports[name].folded(result)
            cotangents.append(cotangent_of(name))
            pairs.append((result, self._add_input(cotangent_of(name), result.dtype, result.shape)))

        variables = [self._values[name] for name in arguments]
        if len(pairs) == 1:
            gradients = mf.grad(pairs[0][0], variables, pairs[0][1])
        else:  # the total is only differentiated, and never computed
            total = self.fusion.full(mf.DType.F32, [], 0)
            for result, cotangent in pairs:
                total += mf.sum(mf.cast(result * cotangent, mf.DType.F32))
            gradients = mf.grad(total, variables)

        for name, gradient in zip(arguments, gradients, strict=True):
            if name in self.ports:
                self.ports[gradient_of(name)] = self.ports[name].for_gradient()
                self._add_output(gradient_of(name), gradient)
            else:
                whole = [] if self._mesh is None else [None] * gradient.rank
                self.fusion.output(gradient_of(name), gradient, shard=whole, order=range(gradient.rank))
        return cotangents
