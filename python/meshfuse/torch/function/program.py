"""What serves one kind of call: a forward pass, and where gradients are wanted a backward pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

import meshfuse as mf
from meshfuse.torch.function.call import Call
from meshfuse.torch.function.passes import Pass, Place
from meshfuse.torch.function.trace import SEED, Trace, cotangent_of, gradient_of

Tensors = dict[str, torch.Tensor]


class Program:
    def __init__(
        self, trace: Trace, place: Place, wants_gradient: Sequence[str], saved_bytes: int | None
    ) -> None:
        """`trace` has its results declared."""
        self.trace = trace
        self.forward = Pass(trace.fusion.__copy__(), place)
        self.differentiable: list[str] = []  # the results through which a gradient can come back
        self._backwards: dict[tuple[str, ...], Pass] = {}  # by the results that have a cotangent
        self._kept: list[str] = []  # what any of those may take, besides cotangents
        if wants_gradient:
            self._differentiate(wants_gradient, saved_bytes)

    def _differentiate(self, arguments: Sequence[str], saved_bytes: int | None) -> None:
        trace, place = self.trace, self.forward.place
        for target in trace.overwrites.values():
            if target in arguments:
                raise mf.Error(
                    f"'{target}' requires grad, so `into` cannot overwrite it: make the call under "
                    "torch.no_grad()"
                )
        cotangents = trace.add_gradients(arguments)
        reached = {x.name for x in mf.restrict_backward(trace.fusion, cotangents, []).inputs}
        self.differentiable = [name for name in trace.results if cotangent_of(name) in reached]
        if not self.differentiable:
            return
        for name in self.differentiable:
            if name in trace.overwrites:
                raise mf.Error(
                    f"{name} depends on what requires grad, so it cannot overwrite "
                    f"'{trace.overwrites[name]}': return mf.detach of it"
                )
        passes = mf.split_passes(trace.fusion, saved_bytes=saved_bytes, links=place.options["links"])
        if not trace.results.keys() <= {output.name for output in passes.forward.outputs}:
            raise mf.Error(
                f"the body calls mf.grad and '{arguments[0]}' requires grad, which asks for a second "
                "derivative: detach the argument, or make the call under torch.no_grad()"
            )
        self.forward = Pass(passes.forward, place)
        self._whole_backward = passes.backward
        self._kept = [x.name for x in passes.backward.inputs if x.name not in cotangents]

    def __call__(self, call: Call) -> Any:
        if self.differentiable:
            variables = (call.tensors[name] for name in call.wants_gradient)
            values = _Differentiated.apply(self, call, *variables)
        else:
            with torch.no_grad():
                values, _ = self.run_forward(call)
        results = dict(zip(self.new_results(), values, strict=True))
        results |= {name: call.tensors[target] for name, target in self.trace.overwrites.items()}
        return self.trace.returned(results)

    def new_results(self) -> list[str]:
        return [name for name in self.trace.results if name not in self.trace.overwrites]

    def run_forward(self, call: Call) -> tuple[list[torch.Tensor], Tensors]:
        """The new results, and what the backward pass needs.

        An argument or result is kept as the caller knows it, so that autograd sees if it is changed in place.
        """
        inputs = dict(call.tensors)
        if self.trace.random_streams:
            seed = torch.randint(2**62, (), device=call.device)
            inputs[SEED] = seed if self.forward.place.rank == 0 else torch.zeros_like(seed)
        outputs = self.forward(self._pieces_of(inputs), call.sizes, call.scalars)
        for name, target in self.trace.overwrites.items():
            torch.autograd.graph.increment_version(call.tensors[target])
            del outputs[name]
        known = inputs | self._tensors_of(outputs, call.sizes)
        return [known[name] for name in self.new_results()], {name: known[name] for name in self._kept}

    def run_backward(
        self, kept: Tensors, cotangents: Tensors, sizes: Mapping[str, Any], scalars: Mapping[str, Any]
    ) -> Tensors:
        """Empties `kept`. `cotangents` is by result; an argument that none reaches gets no gradient."""
        used = tuple(name for name in self.differentiable if name in cotangents)
        if not used:
            return {}
        if used not in self._backwards:
            absent = [cotangent_of(name) for name in self.differentiable if name not in used]
            fusion = mf.restrict_backward(self._whole_backward, list(map(cotangent_of, used)), absent)
            self._backwards[used] = Pass(fusion, self.forward.place)
        pieces = self._pieces_of(kept | {cotangent_of(name): cotangents[name] for name in used})
        kept.clear()
        return self._tensors_of(self._backwards[used](pieces, sizes, scalars), sizes)

    def _pieces_of(self, tensors: Mapping[str, Any]) -> Tensors:
        ports = self.trace.ports
        return {name: ports[name].piece_of(x) if name in ports else x for name, x in tensors.items()}

    def _tensors_of(self, pieces: Tensors, sizes: Mapping[str, Any]) -> Tensors:
        ports = self.trace.ports
        return {name: ports[name].tensor_of(x, sizes) if name in ports else x for name, x in pieces.items()}


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, call: Call, *variables: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results, kept = program.run_forward(call)
        # Not the call itself, which would keep all its tensors alive.
        ctx.program, ctx.sizes, ctx.scalars = program, call.sizes, call.scalars
        ctx.variables, ctx.kept = call.wants_gradient, list(kept)
        ctx.save_for_backward(*kept.values())
        named = zip(program.new_results(), results, strict=True)
        ctx.mark_non_differentiable(*(x for name, x in named if name not in program.differentiable))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise mf.Error(
                "a fusion has no second derivative, so its backward pass refuses create_graph=True"
            )
        program: Program = ctx.program
        kept = dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, activations go as gradients come
        given = {name: x for name, x in zip(program.new_results(), cotangents, strict=True) if x is not None}
        gradients = program.run_backward(kept, given, ctx.sizes, ctx.scalars)
        return None, None, *(gradients.get(gradient_of(name)) for name in ctx.variables)
