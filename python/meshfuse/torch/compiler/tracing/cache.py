"""Keeps AOTAutograd's work from one process to the next.

Tracing and partitioning take most of the time that a graph needs to compile. PyTorch's AOTAutogradCache
stores their result for any backend whose compiled functions can be pickled, and looks after the files and the
guards of dynamic shapes. What meshfuse gives it to store is the ATen graph as it came from AOTAutograd. So a
hit is compiled just as a miss is, and fills the report and the logs alike. Its kernels come from meshfuse's
own cache.
"""

import contextvars
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.autograd_cache import (
    BypassAOTAutogradCache,
    should_use_local_autograd_cache,
    should_use_remote_autograd_cache,
)
from torch._functorch._aot_autograd.schemas import (
    OutputType,
    SerializableAOTDispatchCompiler,
    ViewAndMutationMeta,
)
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor.output_code import OutputCode
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from meshfuse.torch.compiler.calls.boxed_call import Boxed
from meshfuse.torch.compiler.graph.origin import argument_names, record_origins
from meshfuse.torch.compiler.passes.mutations import return_views_of_inputs
from meshfuse.torch.compiler.tracing.cache_key import (
    calls_unseen_code,
    forget_hashes_of_meshes,
    key_beyond_pytorchs,
)
from meshfuse.torch.compiler.tracing.pickled_graph import pickle_graph, unpickle_graph

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Boxed]
Kind = Literal["forward", "backward", "inference"]


@dataclass(frozen=True)
class _Request:
    compilers: Mapping[Kind, Compiler]
    backward_may_wait: bool


# PyTorch unpickles an entry by itself, so this is how one finds the call that wants it.
_request: contextvars.ContextVar[_Request] = contextvars.ContextVar("request")


def cached_aot_autograd(
    captured: fx.GraphModule,
    example_inputs: Sequence[Any],
    key: str,
    *,
    fw_compiler: Compiler,
    bw_compiler: Compiler,
    inference_compiler: Compiler,
    **options: Any,
) -> Callable[..., Any]:
    """Does what `aot_autograd` does. `key` has whatever of the caller's may change the traced graphs."""
    request = _Request(
        {"forward": fw_compiler, "backward": bw_compiler, "inference": inference_compiler},
        backward_may_wait=not aot_config.force_non_lazy_backward_lowering,
    )
    is_on = should_use_local_autograd_cache() or should_use_remote_autograd_cache()
    is_on = is_on and not calls_unseen_code(captured)
    arguments = argument_names(captured)

    def compiler_of(kind: Kind) -> Any:
        def keep(module: fx.GraphModule, inputs: Sequence[Any]) -> TracedGraph:
            context = TracingContext.try_get()
            if context and context.fw_metadata:
                module.meta["static_inputs"] = list(context.fw_metadata.static_input_indices)
                # A saved tensor is overwritten only if nothing else holds it, so `retain_graph` may work.
                # The list is emptied in place, since with DTensors two records share it.
                (context.fw_metadata.bw_donated_idxs or []).clear()
                if kind != "backward":
                    return_views_of_inputs(module.graph, _outputs_aliasing_inputs(context.fw_metadata))
            record_origins(module, arguments)
            traced = TracedGraph(kind, module if is_on else None)
            traced.compile(request, module, inputs, context)
            return traced

        # AOTAutograd asks its cache only for a compiler of this class.
        return SerializableAOTDispatchCompiler(TracedGraph, keep) if is_on else keep

    tag = key + key_beyond_pytorchs(captured, example_inputs, options["decompositions"]) if is_on else ""
    forget_hashes_of_meshes(example_inputs)
    token = _request.set(request)
    try:
        # An entry is saved once both graphs have been handed over, which must be while these settings hold.
        with (
            aot_config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
            torch.compiler.config.patch(cache_key_tag=torch.compiler.config.cache_key_tag + tag),  # type: ignore[attr-defined]
        ):
            return aot_autograd(
                fw_compiler=compiler_of("forward"),
                bw_compiler=compiler_of("backward"),
                inference_compiler=compiler_of("inference"),
                **options,
            )(captured, example_inputs)
    finally:
        _request.reset(token)


def _outputs_aliasing_inputs(metadata: ViewAndMutationMeta) -> list[int]:
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    return [
        i for i, x in enumerate(metadata.output_info, first) if x.output_type is OutputType.alias_of_input
    ]


def static_inputs_of(module: fx.GraphModule) -> list[int]:
    """Of a forward graph: the parameters, the buffers, and what `mark_static_address` was given."""
    return list(module.meta.get("static_inputs", []))


class TracedGraph(OutputCode):
    """A forward, backward or inference graph. Called, it runs; pickled, it is the graph before compiling."""

    _run: Boxed

    def __init__(self, kind: Kind, stored: fx.GraphModule | None) -> None:
        self._boxed_call = True
        self._kind = kind
        self._pickled: bytes | str = "the cache is off"  # or why the graph cannot be stored
        try:
            if stored is not None:
                self._pickled = pickle_graph(stored)
        except Exception as error:  # a graph may hold any object at all
            self._pickled = f"meshfuse cannot pickle its {kind} graph: {error}"

    def compile(
        self,
        request: _Request,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        context: TracingContext | None,
    ) -> None:
        """A backward graph waits for its first call, unless compiling it may add guards on sizes."""
        compilation = CompileContext.try_get()

        def compile_now() -> Boxed:
            with tracing(context), compile_context(compilation):
                self._run = request.compilers[self._kind](module, inputs)
            return self._run

        self._run = lambda arguments: compile_now()(arguments)
        if self._kind != "backward" or not request.backward_may_wait or _is_dynamic(inputs):
            compile_now()

    def __call__(self, inputs: Any) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        if isinstance(self._pickled, str):
            raise BypassAOTAutogradCache(self._pickled)

    def __getstate__(self) -> Any:
        pickled = self._pickled
        return self._kind, zlib.compress(pickled, 1) if isinstance(pickled, bytes) else pickled

    def __setstate__(self, state: Any) -> None:
        """zlib's checksum fails here if the entry is damaged, which PyTorch takes as a miss."""
        self._boxed_call = True
        self._kind, pickled = state
        self._pickled = zlib.decompress(pickled) if isinstance(pickled, bytes) else pickled

    def post_compile(self, example_inputs: Any, constants: Any, graph_kwargs: Any) -> None:
        """PyTorch calls it on a hit, and then adds the guards that were recorded with the entry."""
        assert isinstance(self._pickled, bytes)
        module, fake_mode = unpickle_graph(self._pickled)
        inputs = [x.meta.get("val") for x in module.graph.find_nodes(op="placeholder")]
        self.compile(_request.get(), module, inputs, TracingContext(fake_mode))


def _is_dynamic(inputs: Sequence[Any]) -> bool:
    return has_free_symbols([x for x in inputs if isinstance(x, torch.Tensor | torch.SymInt)])
