"""One trace of ordinary PyTorch code, as a fused function of its arguments and of the tensors it found."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

import meshfuse as mf
from meshfuse.torch.compiler.fusing.translation import Translation, operands_of
from meshfuse.torch.compiler.graph.origin import name_of, origin_of
from meshfuse.torch.compiler.graph.sizes import Symbols
from meshfuse.torch.compiler.graph.traversal import after_operands
from meshfuse.torch.compiler.rules import RULES, UnsupportedError
from meshfuse.torch.distribution.holders import Returned, tensors_in
from meshfuse.torch.distribution.lowering import lower
from meshfuse.torch.distribution.masks import simplify_attention
from meshfuse.torch.distribution.recorder import Recorder
from meshfuse.torch.distribution.watch import Watch
from meshfuse.torch.function import FusedFunction
from meshfuse.torch.function.call import Leaves, Placements
from meshfuse.torch.function.trace import current_trace

Run = Callable[[dict[str, Any]], Any]  # calls the code with its arguments by name


def traits_of(x: torch.Tensor) -> tuple[object, ...]:
    """All that a trace knows of a tensor."""
    return x.shape, x.dtype, x.device, x.requires_grad


def _is_known(x: torch.Tensor) -> bool:
    """Whether every rank has its values now, and will know when they change."""
    return not (isinstance(x, DTensor) or is_fake(x) or x.is_meta or x.requires_grad or x.is_inference())


@contextlib.contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """Fake tensors must meet neither the caller's modes, nor the casts that autocast remembers."""
    grad, cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with _disable_current_modes(), torch.inference_mode(False), torch.set_grad_enabled(grad):
            yield
    finally:
        torch.set_autocast_cache_enabled(cache)


def _refuse_hidden_tensors(constants: Mapping[str, object]) -> None:
    for name, x in constants.items():
        if tensors_in(x):
            kind = type(x).__name__
            raise mf.Error(f"distribute cannot take '{name}', a {kind} that holds tensors and is no pytree")


def _record(run: Run, leaves: Leaves, recorder: Recorder, watch: Watch) -> Returned:
    constants = {name: x for name, x in leaves.values.items() if not isinstance(x, torch.Tensor)}
    fakes = {name: recorder.add_input(x, name) for name, x in leaves.values.items() if name not in constants}
    _refuse_hidden_tensors(constants)
    for name, x in constants.items():
        watch.add(x, name)
    try:
        with watch.following_calls(recorder.modules), recorder.recording():
            returned = Returned(run(leaves.arguments_with(constants | fakes)))
    finally:
        assigned = watch.undo(lambda x: any(map(recorder.is_traced, tensors_in(x))))
    if assigned:
        raise mf.Error(
            f"distribute cannot take the assignment of a tensor to '{assigned[0]}', since Python runs only "
            "once: return the tensor, or copy it into a buffer"
        )
    _refuse_hidden_tensors(constants)  # the code may have filled one
    if not returned.tensors or not recorder.inputs:
        raise mf.Error("distribute needs code that reads a tensor and returns one")
    recorder.graph.output([recorder.read(recorder.stand_in(x)) for x in returned.tensors])
    return returned


class Capture:
    def __init__(
        self,
        code: object,
        run: Run,
        leaves: Leaves,
        placements: Sequence[Placements],
        options: Mapping[str, Any],
    ) -> None:
        """`options` are those of a fused function."""
        self._watch = Watch()
        self._watch.add(code)
        with _apart_from_the_caller():
            recorder = Recorder()
            self._returned = _record(run, leaves, recorder, self._watch)
            self._lower(recorder)
        if recorder.met_checkpoint and options["saved_bytes"] is None:
            warnings.warn(
                "distribute ignores checkpoints and other hooks for saved tensors: limit what it keeps with "
                "saved_bytes",
                stacklevel=1,
            )
        devices = (x.fake.device for x in recorder.inputs)
        self._device = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))

        count = len(self._returned.tensors)
        if placements and len(placements) != count:
            raise mf.Error(
                f"placements needs an entry for each of {count} tensors, and has {len(placements)}"
            )
        self._function = FusedFunction(
            self._body,
            placements=[*(placements or [None] * count), *[None] * len(self._updates)],
            into=[*[None] * count, *self._updates],
            dynamic=False,
            replicates=True,
            **options,
        )

    def _lower(self, recorder: Recorder) -> None:
        module = lower(recorder.graph, [x.fake for x in recorder.inputs], recorder.fake_mode)
        self._graph = graph = module.graph
        inputs = dict(zip(graph.find_nodes(op="placeholder"), recorder.inputs, strict=True))
        found = {node: x.source for node, x in inputs.items() if isinstance(x.source, torch.Tensor)}
        found |= {node: getattr(module, node.target) for node in graph.nodes if node.op == "get_attr"}
        names = {node: x.source for node, x in inputs.items() if isinstance(x.source, str)}
        paths = self._watch.names_of_tensors()
        for node, x in found.items():
            name = paths.get(id(x), "constant")
            names[node] = f"{name} {len(names)}" if name == "constant" or name in names.values() else name

        writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        written = {node.all_input_nodes[0]: node for node in writes}
        for node in written:
            if inputs[node].fake.grad_fn is not None:
                raise mf.Error(f"distribute cannot take a write to '{names[node]}' of what requires grad")
        self._updates = {names[node]: write for node, write in written.items()}

        constants = {node: x for node, x in found.items() if _is_known(x) and node not in written}
        self._versions = [
            (found[node], found[node]._version) for node in simplify_attention(graph, constants)
        ]
        self._traits = [(x, traits_of(x)) for x in found.values()]

        self._results: list[fx.Node] = pytree.tree_leaves(graph.output_node().args)
        needed = set(after_operands([*self._results, *writes], operands_of))
        needed.add(next(iter(inputs)))  # even if nothing reads it, it tells the device and the mesh
        self._nodes = [node for node in graph.nodes if node in needed and node.op == "call_function"]
        self._inputs = {name: node for node, name in names.items() if node in needed}
        self._found = {names[node]: x for node, x in found.items()}

    def _body(self, /, **inputs: mf.Tensor) -> list[mf.Tensor]:
        given = {self._inputs[name]: x for name, x in inputs.items()}
        fusion = current_trace("distribute").fusion
        translation = Translation([], self._device, Symbols(self._graph), {}, fusion=fusion, given=given)
        for node in self._nodes:
            try:
                if isinstance(node.target, torch._ops.OperatorBase) and node.target not in RULES:
                    raise UnsupportedError(f"meshfuse has no {name_of(node.target)}")
                translation.add(node)
            except (UnsupportedError, mf.Error) as refusal:
                raise mf.Error(f"distribute cannot take {origin_of(node)}: {refusal}") from None
        fusion.set_origin("")
        updates = [mf.detach(translation.value(node)) for node in self._updates.values()]
        return [*map(translation.value, self._results), *updates]

    def is_current(self) -> bool:
        return (
            self._watch.is_unchanged()
            and all(traits_of(x) == traits for x, traits in self._traits)
            and all(x._version == version for x, version in self._versions)
        )

    def __call__(self, leaves: Leaves) -> Any:
        tensors = leaves.values | self._found
        # Eager lets a tensor on the host meet those on a GPU, as a number or through `to`.
        results = self._function(**{name: tensors[name].to(self._device) for name in self._inputs})
        return self._returned.with_tensors(iter(results))
