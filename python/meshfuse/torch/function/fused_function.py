"""The decorator `fusion`, and the programs that a decorated function keeps."""

import functools
import inspect
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

import torch
import torch._dynamo
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

import meshfuse as mf
from meshfuse.torch.bounded_dict import BoundedDict
from meshfuse.torch.function.call import Call, Placements, bind, by_name
from meshfuse.torch.function.passes import Place
from meshfuse.torch.function.program import Program
from meshfuse.torch.function.trace import Trace
from meshfuse.torch.placements import group_of, nearest_placements

Body = Callable[..., Any]

_MOST_PROGRAMS = 512

_functions: weakref.WeakValueDictionary[str, "FusedFunction"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@torch._dynamo.nonstrict_trace
def _call_by_key(key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Dynamo puts this in its graph without reading it, and traces again for another key."""
    return _functions[key].call(args, kwargs)


def _entry_for_each(option: str, entries: Sequence[Any], trace: Trace) -> dict[str, Any]:
    """By result. An entry stands for one item of what the body returned, and for all tensors in that item."""
    if not entries:
        return dict.fromkeys(trace.results)
    items = list(dict.fromkeys(path[:1] for path in trace.paths.values()))
    if len(entries) != len(items):
        raise mf.Error(f"{option} needs an entry for each of {len(items)} results, and has {len(entries)}")
    return {name: entries[items.index(path[:1])] for name, path in trace.paths.items()}


class FusedFunction:
    """Builds a program for each combination of dtypes, shapes, placements and constants that it meets."""

    def __init__(
        self,
        body: Body,
        placements: Sequence[Placements],
        into: Sequence[str | None],
        dynamic: bool,
        links: mf.LinkModel | None = None,
        overlap_budget: int | None = None,
        peer_memory: bool = False,
        saved_bytes: int | None = None,
        *,
        replicates: bool = False,
    ) -> None:
        """`fusion` describes the options. With `replicates`, plain tensors may stand beside DTensors."""
        functools.update_wrapper(self, body)
        self._body = body
        self._signature = inspect.signature(body)
        self._placements = placements
        self._into = into
        self._dynamic = dynamic
        self._saved_bytes = saved_bytes
        self._replicates = replicates
        self._options: dict[str, Any] = {
            "links": links,
            "overlap_budget": overlap_budget,
            "peer_memory": peer_memory,
        }
        # By mesh, since only the ranks of one make the same calls.
        self._programs: dict[Hashable, BoundedDict[Hashable, Program]] = defaultdict(
            functools.partial(BoundedDict, _MOST_PROGRAMS)
        )
        self._key = str(next(_numbers))
        _functions[self._key] = self

    def __deepcopy__(self, memo: object) -> "FusedFunction":
        """As with any function, copies of a module share it."""
        return self

    def executor(self, *args: Any, **kwargs: Any) -> mf.Executor:
        """The executor of the forward pass for these arguments; its planner describes the steps.

        With DTensors it counts as a call among those that are remembered, so all ranks must ask.
        """
        return self._program(self._read(args, kwargs)).forward.executor

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _call_by_key(self._key, args, kwargs)
        return self.call(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = self._read(args, kwargs)
        return self._program(call)(call)

    def _read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        return Call(by_name(self._signature, args, kwargs), self._dynamic, self._placements, self._replicates)

    def _program(self, call: Call) -> Program:
        programs, key = self._programs[call.mesh], call.key()
        program = programs.get(key)
        if program is None:
            with _disable_current_modes():  # a mesh holds real tensors, also where the arguments are fake
                program = programs[key] = self._build(call)
        return program

    def _build(self, call: Call) -> Program:
        trace = self._trace(call, {})
        free = [name for name in trace.results if name not in trace.ports and name not in trace.overwrites]
        if call.mesh is not None and free:
            # The compiler's choices are pinned: they must suit DTensor, and must not change with the sizes.
            planner = mf.Planner(trace.fusion, **self._options)
            chosen = {
                name: nearest_placements(planner.output_piece(name).placement, call.mesh.ndim)
                for name in free
            }
            trace = self._trace(call, chosen)
        place = Place(call.device, None if call.mesh is None else group_of(call.mesh), self._options)
        return Program(trace, place, call.wants_gradient, self._saved_bytes)

    def _trace(self, call: Call, chosen: Mapping[str, Placements]) -> Trace:
        def body(arguments: dict[str, Any]) -> Any:
            bound = bind(self._signature, arguments)
            return self._body(*bound.args, **bound.kwargs)

        trace = Trace(call, body)
        if not trace.results:
            raise mf.Error("a fused function must return at least one tensor")
        placements = _entry_for_each("placements", self._placements, trace) | dict(chosen)
        into = _entry_for_each("into", self._into, trace)
        for name, path in trace.paths.items():
            trace.add_result(name, placements[name], into[name] and into[name] + pytree.keystr(path[1:]))
        return trace


@overload
def fusion(body: Body, /) -> FusedFunction: ...
@overload
def fusion(
    *,
    placements: Sequence[Placements] = (),
    into: Sequence[str | None] = (),
    dynamic: bool = False,
    links: mf.LinkModel | None = None,
    overlap_budget: int | None = None,
    peer_memory: bool = False,
    saved_bytes: int | None = None,
) -> Callable[[Body], FusedFunction]: ...
def fusion(
    body: Body | None = None,
    /,
    *,
    placements: Sequence[Placements] = (),
    into: Sequence[str | None] = (),
    dynamic: bool = False,
    links: mf.LinkModel | None = None,
    overlap_budget: int | None = None,
    peer_memory: bool = False,
    saved_bytes: int | None = None,
) -> FusedFunction | Callable[[Body], FusedFunction]:
    """Turns a function of meshfuse tensors into one of PyTorch tensors or DTensors, which autograd sees into.

    Arguments and results may be lists, dicts and other pytrees of tensors. An argument that is a float
    becomes a run-time scalar, and a DeviceMesh a Mesh; all else is constant.

    placements: for each result, its DTensor placements, or None to let the compiler choose.
    into: for each result, the argument that it overwrites, or None.
    dynamic: makes extents symbolic, so that one program serves many shapes.
    links: the machine for which shardings are chosen and steps are ordered.
    overlap_budget: the bytes by which hiding communication may raise a rank's workspace.
    peer_memory: lets kernels and copies reach the memory of other ranks on the node.
    saved_bytes: the most that a rank keeps for the backward pass, which computes the rest again.
    """

    def wrap(body: Body) -> FusedFunction:
        return FusedFunction(body, placements, into, dynamic, links, overlap_budget, peer_memory, saved_bytes)

    return wrap if body is None else wrap(body)
