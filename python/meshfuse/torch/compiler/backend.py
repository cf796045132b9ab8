"""From the graph that Dynamo captured to PyTorch ops and fusions."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition

from meshfuse.torch.compiler.calls.boxed_call import Boxed, boxed_call
from meshfuse.torch.compiler.calls.cuda_graphs import compilers_for
from meshfuse.torch.compiler.collectives.shared_graph import compile_with_collectives
from meshfuse.torch.compiler.debugging.cliffs import warn_of_unfused, warn_once
from meshfuse.torch.compiler.debugging.nan_check import NanCheck
from meshfuse.torch.compiler.debugging.output_code import log_output_code
from meshfuse.torch.compiler.fusing.grouping import group_nodes
from meshfuse.torch.compiler.fusing.rewrite import rewrite
from meshfuse.torch.compiler.fusing.roles import assign_roles, is_fused
from meshfuse.torch.compiler.graph.sizes import Symbols
from meshfuse.torch.compiler.passes.attention import drop_unused_seeds
from meshfuse.torch.compiler.passes.gather_makers import gather_makers
from meshfuse.torch.compiler.passes.higher_order import compile_higher_order_ops
from meshfuse.torch.compiler.passes.index_adds import merge_index_adds
from meshfuse.torch.compiler.passes.mutations import let_custom_ops_write_inputs, write_inputs_early
from meshfuse.torch.compiler.passes.one_hot import fuse_one_hot_scatters
from meshfuse.torch.compiler.passes.partial_writes import write_parts_in_place
from meshfuse.torch.compiler.passes.running_totals import keep_running_totals
from meshfuse.torch.compiler.passes.seeds import draw_seeds_together, save_seeds
from meshfuse.torch.compiler.settings import Settings
from meshfuse.torch.compiler.tracing.cache import cached_aot_autograd
from meshfuse.torch.compiler.tracing.decompositions import decompositions
from meshfuse.torch.compiler.tracing.saved_views import save_bases_of_views
from meshfuse.torch.compiler.tracing.streams import run_on_marked_streams, uses_streams


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(..., backend="meshfuse")` calls. The options are the fields of `Settings`."""
    settings = Settings.read(options or {}, mode)
    if uses_streams(module):
        warn_once(
            "a graph that uses streams", "PyTorch runs it op by op. Enter streams around the compiled call"
        )
        if settings.report is not None:
            settings.report.add_whole(module, "its graph uses streams")
        return run_on_marked_streams(module)
    forward, backward, inference = compilers_for(
        functools.partial(compile_graph, settings=settings), settings
    )
    return cached_aot_autograd(
        module,
        example_inputs,
        settings.cache_key(),
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=inference,
        decompositions=decompositions(settings.fuse_dropout),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Cuts a graph into its forward and backward passes."""
    save_seeds(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    save_bases_of_views(forward, backward, kwargs["num_fwd_outputs"])
    return forward, backward


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any], settings: Settings) -> Boxed:
    """Compiles one forward or backward graph of ATen ops."""
    nan_check = NanCheck(module) if settings.check_nans else None
    run = compile_with_collectives(module, settings, functools.partial(to_fusions, settings=settings))
    return boxed_call(nan_check.around(run) if nan_check else run)


def to_fusions(module: fx.GraphModule, settings: Settings) -> fx.GraphModule:
    """For a graph with collectives, this waits for the first call, and may be called on several versions."""
    report = settings.report
    merge_index_adds(module.graph)
    let_custom_ops_write_inputs(module.graph)
    fates = compile_higher_order_ops(module, functools.partial(to_fusions, settings=settings))
    drop_unused_seeds(module.graph)
    draw_seeds_together(module.graph)
    fuse_one_hot_scatters(module.graph)
    write_inputs_early(module.graph)
    symbols = Symbols(module.graph)
    write_parts_in_place(module.graph, functools.partial(is_fused, symbols=symbols))
    gather_makers(module.graph, symbols.makers)
    keep_running_totals(module.graph)
    roles, reasons = assign_roles(module.graph, symbols)
    steps = group_nodes(module.graph, roles)
    compiled = rewrite(module, steps, roles, symbols, Counter() if report is None else report.handed_back)
    warn_of_unfused(steps, reasons)
    if report is not None:
        report.add(steps, reasons, compiled)
        report.higher_order.update(fates)
    log_output_code(compiled)
    return compiled
