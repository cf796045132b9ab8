"""A call's arguments, sorted into what its program depends on and what that is merely given."""

import inspect
import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.utils import _pytree as pytree

import meshfuse as mf
from meshfuse.torch.placements import needs_constant_shape

Placements = Sequence[Placement] | None


def key_of_constant(name: str, x: object) -> Hashable:
    """Equal only for values that give the same program, which 1, 1.0 and True need not."""
    if isinstance(x, float):
        return repr(x)  # -0.0 equals 0.0, and NaN equals nothing
    try:
        hash(x)
    except TypeError:
        try:
            return pickle.dumps(x)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise mf.Error(f"'{name}' is a constant that can be neither hashed nor pickled") from error
    return type(x), x


def example_of(extent: int | torch.SymInt) -> int:
    """Its value in the call that torch.compile is tracing. `int` would tie the graph to that value."""
    return cast(int, extent.node.hint) if isinstance(extent, torch.SymInt) else extent


class Leaves:
    """Named arguments without their containers: `w=[a, b]` has the leaves `w[0]` and `w[1]`."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self._arguments = list(arguments)
        self._containers: dict[str, tuple[list[str], pytree.TreeSpec]] = {}
        for name, x in arguments.items():
            if isinstance(x, torch.Tensor) or pytree.tree_is_leaf(x):
                self.values[name] = x
                continue
            items, spec = pytree.tree_flatten_with_path(x)
            named = {name + pytree.keystr(path): item for path, item in items}
            self._containers[name] = list(named), spec
            self.values |= named

    def key(self) -> Hashable:
        return *self._arguments, *((name, repr(spec)) for name, (_, spec) in self._containers.items())

    def arguments_with(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments, with other values for their leaves."""

        def argument(name: str) -> Any:
            if name not in self._containers:
                return values[name]
            names, spec = self._containers[name]
            return pytree.tree_unflatten([values[leaf] for leaf in names], spec)

        return {name: argument(name) for name in self._arguments}


class Call:
    def __init__(
        self, arguments: Mapping[str, Any], dynamic: bool, results: Sequence[Placements], replicates: bool
    ) -> None:
        """With `replicates`, plain tensors may stand beside DTensors, and are the same on all ranks."""
        self.leaves = Leaves(arguments)
        self.tensors: dict[str, torch.Tensor] = {}
        self.scalars: dict[str, float | torch.SymFloat] = {}
        self.constants: dict[str, Any] = {}
        for name, x in self.leaves.values.items():
            if isinstance(x, torch.Tensor):
                self.tensors[name] = x
            elif isinstance(x, float | torch.SymFloat) and name in arguments:
                self.scalars[name] = x
            else:
                self.constants[name] = _PLAIN_NUMBER[type(x)](x) if type(x) in _PLAIN_NUMBER else x
        self.mesh = self._common_mesh(replicates)
        self.device = self._device()
        self.wants_gradient = tuple(
            name for name, x in self.tensors.items() if x.requires_grad and torch.is_grad_enabled()
        )
        if dynamic and self.mesh is not None:
            placed = [*results, *(x.placements for x in self.tensors.values() if isinstance(x, DTensor))]
            dynamic = not any(needs_constant_shape(placements or (), self.mesh) for placements in placed)
        self.sizes: dict[str, int | torch.SymInt] = {}
        self._dims: dict[int, str] = {}
        # Each extent is a number, or the name of a dim.
        self.shapes = {
            name: tuple(map(self._dim_of if dynamic else int, x.shape)) for name, x in self.tensors.items()
        }

    def _dim_of(self, extent: int | torch.SymInt) -> int | str:
        """Equal extents share a dim. 0 and 1 stay constant, since they change what broadcasts."""
        if self.mesh is not None:  # the extents of a rank's pieces are known only as numbers
            extent = int(extent)
        if extent <= 1:
            return int(extent)
        name = self._dims.setdefault(example_of(extent), f"size.{len(self._dims)}")
        shared = self.sizes.setdefault(name, extent)
        if shared is not extent:
            bool(shared == extent)  # asking makes torch.compile trace again where they differ
        return name

    def _common_mesh(self, replicates: bool) -> DeviceMesh | None:
        meshes = {name: x.device_mesh for name, x in self.tensors.items() if isinstance(x, DTensor)}
        meshes |= {name: x for name, x in self.constants.items() if isinstance(x, DeviceMesh)}
        if not meshes:
            return None
        first, mesh = next(iter(meshes.items()))
        for name, other in meshes.items():
            if other != mesh:
                raise mf.Error(f"'{first}' is on {mesh} and '{name}' on {other}; a call takes one mesh")
        for name, x in self.tensors.items():
            if name not in meshes and x.ndim > 0 and not replicates:
                raise mf.Error(f"'{name}' must be a DTensor, since '{first}' is on a mesh")
        return mesh

    def _device(self) -> torch.device:
        if not self.tensors:
            raise mf.Error("a fusion needs a tensor argument, to tell its device")
        return next(iter(self.tensors.values())).device

    def key(self) -> Hashable:
        return (
            self.device,
            self.mesh,
            self.leaves.key(),
            self.wants_gradient,
            tuple(self.scalars),
            *(
                (name, x.dtype, self.shapes[name], x.placements if isinstance(x, DTensor) else None)
                for name, x in self.tensors.items()
            ),
            *(key_of_constant(name, x) for name, x in self.constants.items()),
        )


# A constant is built into the program, so torch.compile must not keep it symbolic.
_PLAIN_NUMBER: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def by_name(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments with their defaults. Those that `**kwargs` takes go by their own names."""
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments: dict[str, Any] = {}
    for name, x in bound.arguments.items():
        arguments |= x if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: x}
    return arguments


def bind(signature: inspect.Signature, arguments: Mapping[str, Any]) -> inspect.BoundArguments:
    """The reverse of `by_name`."""
    rest = dict(arguments)
    bound = {
        name: rest if parameter.kind is inspect.Parameter.VAR_KEYWORD else rest.pop(name)
        for name, parameter in signature.parameters.items()
    }
    return inspect.BoundArguments(signature, bound)
