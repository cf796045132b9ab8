"""`mode="reduce-overhead"`: hands compiled graphs to PyTorch's CUDA graph trees.

The trees run a graph once to warm it up, record its second call, and replay that from then on. A fusion needs
nothing special for this, since it runs on the current stream and takes all its memory from PyTorch. What is
left to do here is to say which inputs stay at their addresses, and which graphs a replay would get wrong.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from meshfuse.torch.compiler.calls.boxed_call import Boxed, marked_as_boxed
from meshfuse.torch.compiler.graph.effects import written_by
from meshfuse.torch.compiler.graph.nodes import results_of
from meshfuse.torch.compiler.settings import Settings
from meshfuse.torch.compiler.tracing.cache import Compiler, Kind, static_inputs_of

_log = logging.getLogger(__name__)


def compilers_for(compiler: Compiler, settings: Settings) -> list[Compiler]:
    """Of the forward, backward and inference graphs that AOTAutograd makes of one of Dynamo's."""
    recorder = _Recorder(compiler, settings)
    return [
        functools.partial(recorder.compile, kind) if settings.cuda_graphs else compiler
        for kind in get_args(Kind)
    ]


class _Recorder:
    """Remembers a forward graph's fate, on which that of its backward graph depends."""

    def __init__(self, compiler: Compiler, settings: Settings) -> None:
        self._compiler = compiler
        self._report = settings.report
        self._checks_nans = settings.check_nans
        self._recorded_on: torch.device | None = None  # by the forward graph

    def compile(self, kind: Kind, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        mutated = _mutated_inputs(module.graph)
        run = self._compiler(module, example_inputs)
        reason = "check_nans waits for the GPU" if self._checks_nans else why_not_recordable(module)
        if reason is None and kind == "backward" and self._recorded_on is None:
            reason = "its forward graph is not recorded"
        if reason is None:
            return self._recorded(kind, module, run, mutated)
        _log.warning("meshfuse does not record this %s graph as a CUDA graph: %s", kind, reason)
        if self._report is not None:
            self._report.not_recorded[reason] += 1
        return run if self._recorded_on is None else _ending_the_step(run, self._recorded_on)

    def _recorded(self, kind: Kind, module: fx.GraphModule, run: Boxed, mutated: tuple[int, ...]) -> Boxed:
        from torch._dynamo.backends.cudagraphs import get_stack_traces
        from torch._inductor import cudagraph_trees, cudagraph_utils, utils

        (self._recorded_on,) = _devices_of(module.graph)
        # The trees look for ints among these, and record a graph for each combination of their values.
        values = [x.meta.get("val") for x in module.graph.find_nodes(op="placeholder")]
        recorded: Any = cudagraph_trees.cudagraphify_impl(
            run,
            [0 if isinstance(x, torch.SymInt) else x for x in values],
            # What the forward graph saves lies in the trees' own memory.
            list(range(utils.count_tangents(module))) if kind == "backward" else static_inputs_of(module),
            device_index=self._recorded_on.index,
            is_backward=kind == "backward",
            is_inference=kind == "inference",
            stack_traces=get_stack_traces(module),
            constants=tuple(_constants_of(module)),
            placeholders=tuple(cudagraph_utils.get_placeholder_info(module.graph)),
            mutated_input_idxs=mutated,
        )
        return marked_as_boxed(recorded)


def why_not_recordable(module: fx.GraphModule) -> str | None:
    """A replay repeats the GPU's work alone, with the numbers that the host had when it was recorded."""
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    devices = _devices_of(module.graph)
    for device, node in devices.items():
        if device.type != "cuda":
            return f"{node.name} is on {device}"
    if len(devices) != 1:
        return f"it uses {len(devices)} GPUs"
    for node in module.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return f"{node.name} is a number on the host that may change from call to call"
    if waiting := get_first_incompatible_cudagraph_node(module):
        return f"{waiting.name} makes the host wait for the GPU, or its size depends on data"
    for node in module.graph.nodes:
        if node.target in (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop):
            return f"{node.name} branches on the host"
    return None


def _devices_of(graph: fx.Graph) -> dict[torch.device, fx.Node]:
    """Each with the first node that is on it. Of an op's several results, only those that are used count."""
    devices: dict[torch.device, fx.Node] = {}
    for node in graph.nodes:
        if isinstance(value := node.meta.get("val"), torch.Tensor) and not value.is_meta:
            devices.setdefault(value.device, node)
    return devices


def _mutated_inputs(graph: fx.Graph) -> tuple[int, ...]:
    written = _storages([x for node in graph.nodes for x in written_by(node)])
    return tuple(i for i, x in enumerate(graph.find_nodes(op="placeholder")) if written & _storages(x))


def _storages(argument: Any) -> set[torch.UntypedStorage]:
    nodes = [x for x in tree_leaves(argument) if isinstance(x, fx.Node)]
    return {x.untyped_storage() for node in nodes for x in results_of(node) if x.layout == torch.strided}


def _constants_of(module: fx.GraphModule) -> list[torch.Tensor]:
    attributes = [getattr(module, str(node.target), None) for node in module.graph.find_nodes(op="get_attr")]
    return [x for x in attributes if isinstance(x, torch.Tensor)]


def _ending_the_step(backward: Boxed, device: torch.device) -> Boxed:
    """The trees keep a recorded forward pass's memory until they hear that its backward pass has run."""
    from torch._inductor.cudagraph_trees import get_manager

    def run(arguments: list[Any]) -> Any:
        if manager := get_manager(device.index, create_if_none_exists=False):
            manager.set_to_running_backward()
        return backward(arguments)

    return marked_as_boxed(run)
