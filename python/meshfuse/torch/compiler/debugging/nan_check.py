"""The option `check_nans`: stops at the first graph with a NaN in a result, and finds the op that made it.

A graph runs fused, as always. Only if a result has a NaN does it run again, op by op, from the same inputs
and the same random numbers. Ranks that share a collective decide that together, since it needs them all.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

import meshfuse as mf
from meshfuse.torch.compiler.calls.boxed_call import Boxed
from meshfuse.torch.compiler.collectives.ranks import groups_of
from meshfuse.torch.compiler.debugging.nan_trace import NanTrace, can_hold_nans, from_all_ranks
from meshfuse.torch.compiler.graph.effects import written_by
from meshfuse.torch.compiler.graph.origin import origin_of

# A graph returns these for AOTAutograd's own use. A NaN in one may be masked before the model sees it.
_HIDDEN_OUTPUTS = ("SavedForBackwards", "IntermediateBase")


class NanCheck:
    def __init__(self, module: fx.GraphModule) -> None:
        """Takes a copy of the graph, which compiling changes."""
        graph = copy.deepcopy(module.graph)
        self._module = fx.GraphModule(module, graph)
        self._groups = list(groups_of(graph))
        inputs = graph.find_nodes(op="placeholder")
        writes = {target: node for node in graph.nodes for target in written_by(node)}
        self._writes = {i: writes[x] for i, x in enumerate(inputs) if x in writes}
        outputs: Any = graph.output_node().args[0]
        kinds = [type(x).__name__ for x in graph.output_node().meta.get("desc") or outputs]
        self._results = {i: x for i, x in enumerate(outputs) if not kinds[i].startswith(_HIDDEN_OUTPUTS)}
        values = [node.meta.get("val") for node in graph.nodes]
        self._gpus = list({x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda})

    def around(self, run: Boxed) -> Boxed:
        def checked(arguments: list[Any]) -> Any:
            inputs = list(arguments)
            before = {i: inputs[i].detach().clone() for i in self._writes}
            generators = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
            outputs = run(arguments)
            # All are launched before any is waited for.
            flags = [(node, nans.any()) for node, _, nans in self._nans_in(outputs, inputs, before)]
            spoiled = [origin_of(node) for node, flag in flags if flag]
            if spoiled := from_all_ranks(spoiled[:1], self._groups):
                raise mf.Error(self._explain(spoiled[0], inputs, before, generators))
            return outputs

        return checked

    def _nans_in(
        self, outputs: Sequence[Any], inputs: Sequence[Any], before: dict[int, torch.Tensor]
    ) -> Iterator[tuple[fx.Node, torch.Tensor, torch.Tensor]]:
        """Each result with a mask of its NaNs. Those that an overwritten input had already are no news."""
        for i, node in self._results.items():
            if can_hold_nans(outputs[i]):
                yield node, outputs[i], outputs[i].isnan()
        for i, node in self._writes.items():
            if can_hold_nans(inputs[i]):
                yield node, inputs[i], inputs[i].isnan() & ~before[i].isnan()

    def _explain(
        self,
        result: str,
        inputs: Sequence[Any],
        before: dict[int, torch.Tensor],
        generators: tuple[torch.Tensor, list[torch.Tensor]],
    ) -> str:
        torch.set_rng_state(generators[0])
        for gpu, state in zip(self._gpus, generators[1], strict=True):
            torch.cuda.set_rng_state(state, gpu)
        with torch.no_grad(), _as_before(inputs, before):
            trace = NanTrace(self._module)
            outputs = trace.run(*inputs)
            causes = [
                cause
                for _, x, nans in self._nans_in(outputs, inputs, before)
                for cause in trace.causes_of(x, nans)
            ]
        if causes := from_all_ranks(causes, self._groups):
            return min(causes).text
        return (
            f"{result} gave a NaN, but PyTorch's own kernels make none from the same inputs. "
            "They may round differently; if not, this is a bug in meshfuse."
        )


@contextlib.contextmanager
def _as_before(inputs: Sequence[Any], before: dict[int, torch.Tensor]) -> Iterator[None]:
    """The overwritten inputs have their old values on entry, and again afterwards."""

    def restore() -> None:
        for i, old in before.items():
            inputs[i].copy_(old)

    restore()
    try:
        yield
    finally:
        restore()
