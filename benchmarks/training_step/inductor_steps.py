"""Inductor's steps, read from its scheduler after fusion. No code is generated."""

from collections import Counter
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch import fx
from torch._inductor import config, ir, scheduler
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.dependencies import MemoryDep
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import get_fused_kernel_name, sympy_product

from training_step.fake_gpu import on_fake_gpu
from training_step.steps import Kind, Sizes, Step, kind_of_op


def compile_to_steps(module: fx.GraphModule, inputs: Sequence[Any], sizes: Sizes) -> list[list[Step]]:
    """A list for each graph that AOTAutograd makes of Dynamo's `module`."""
    graphs = []

    def schedule(graph: GraphLowering) -> Any:
        graph.init_wrapper_code()
        graph._update_scheduler()
        graphs.append([step for node in graph.scheduler.nodes for step in _steps_of(node, graph, sizes)])
        return SimpleNamespace(call=lambda arguments: None)

    def compile_for_gpu(graph: fx.GraphModule, examples: Sequence[Any], **options: Any) -> Any:
        with on_fake_gpu(graph, examples):
            return compile_fx_inner(graph, examples, **options)

    with (
        mock.patch.object(GraphLowering, "compile_to_module", schedule),
        config.patch(force_disable_caches=True),
    ):
        compile_fx(module, inputs, inner_compile=compile_for_gpu)
    return graphs


def _steps_of(node: Any, graph: GraphLowering, sizes: Sizes) -> Iterator[Step]:
    if isinstance(node, scheduler.ExternKernelSchedulerNode):
        yield from _call(node, sizes)
    elif not isinstance(node, scheduler.NopKernelSchedulerNode):
        yield _kernel(node, graph, sizes)


def _kernel(node: Any, graph: GraphLowering, sizes: Sizes) -> Step:
    """Inductor's own estimate is not used: it takes a fused gather to read its whole table."""
    parts = node.get_nodes()
    inside = {buffer.get_name(): buffer for part in parts for buffer in part.get_outputs()}

    def is_stored(name: str) -> bool:
        buffer = inside[name]
        return bool(buffer.get_mutations()) or any(user.node not in parts for user in buffer.users)

    def total(accesses: set[Any]) -> int:
        elements: Counter[str] = Counter()
        for access in accesses:
            known = isinstance(access, MemoryDep)
            elements[access.name] += sizes(
                sympy_product(access.size) if known else graph.get_numel(access.name)
            )
        return sum(
            min(count, sizes(graph.get_numel(name))) * graph.get_dtype(name).itemsize
            for name, count in elements.items()
        )

    writes = {x for part in parts for x in part.read_writes.writes if is_stored(x.name)}
    # A scatter depends on its whole target, but only reads the elements that it adds to.
    reads = {x for part in parts for x in part.read_writes.reads if isinstance(x, MemoryDep)}
    added_to = {x for x in writes if x.mode == "atomic_add"}
    read = total({x for x in reads if x.name not in inside}) + total(added_to)
    return Step(Kind.KERNEL, get_fused_kernel_name(parts, "original_aten"), read, total(writes))


def _call(node: Any, sizes: Sizes) -> Iterator[Step]:
    call = node.node
    name = str(call.op_overload or call.python_kernel_name)
    kind = kind_of_op(name)
    if kind is None or isinstance(call, ir.MultiOutput) or (not call.inputs and not call.has_tensor_output()):
        return

    def total(tensors: list[Any]) -> int:
        dense = [x for x in tensors if isinstance(x, ir.IRNode) and x.has_tensor_output()]
        return sum(sizes.bytes_of(x.get_size(), x.get_stride(), x.get_dtype()) for x in dense)

    results = [
        call,
        *getattr(call, "outputs", []),
        *(y for x in call.mutation_outputs for y in x.get_mutation_buffers()),
    ]
    yield Step(kind, name, total(call.inputs), total(results))
