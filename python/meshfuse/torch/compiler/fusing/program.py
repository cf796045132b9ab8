"""A region's fusion, with the outputs that PyTorch expects of it."""

import functools
from collections.abc import Hashable, Mapping

import torch

import meshfuse as mf
from meshfuse.torch.compiler.fusing.region import Region
from meshfuse.torch.compiler.fusing.translation import Translation
from meshfuse.torch.compiler.graph.nodes import results_of
from meshfuse.torch.compiler.graph.origin import origin_of
from meshfuse.torch.tensors import open_device


class Program:
    def __init__(self, translation: Translation, region: Region) -> None:
        self.fusion = translation.fusion
        self.device = region.device
        self.signs = translation.signs
        self.ranks = translation.ranks
        self._external_steps = tuple(translation.external_steps)
        self._origins = tuple(map(origin_of, [*translation.inputs.values(), *region.nodes]))
        self.outputs = {}
        for i, node in enumerate(region.outputs):
            (like,) = results_of(node)
            shape, strides = translation.sizes(like.shape), translation.sizes(like.stride())
            order = sorted(range(like.ndim), key=[-n.evaluate() for n in strides].__getitem__)
            self.fusion.set_origin(origin_of(node))
            # An external step's result has been given its order already.
            self.fusion.output(
                f"y{i}", translation.value(node), order=[] if node in region.external else order
            )
            self.outputs[f"y{i}"] = like.dtype, shape, strides
        names = {node: name for name, node in translation.inputs.items()}
        self.overwritten = [names[node.all_input_nodes[0]] for node in region.writes]
        for i, node in enumerate(region.writes, len(region.outputs)):
            target = translation.value(node.all_input_nodes[0])
            self.fusion.set_origin(origin_of(node))
            self.fusion.output(f"y{i}", translation.value(node), into=target)
        self.scalars = list(translation.scalars)
        # A hook may have left another stream reading a gradient. Only PyTorch's allocator waits for that.
        gradients = [x.op == "placeholder" and "tangents" in x.name for x in translation.inputs.values()]
        self._read_only = [i for i, is_gradient in enumerate(gradients) if is_gradient]

    def __eq__(self, other: object) -> bool:
        """Whether they can stand in for each other. Another layer's program would name that layer."""
        return isinstance(other, Program) and self._origins == other._origins and self.work == other.work

    def __hash__(self) -> int:
        """The origins tell most programs apart, and `work` takes writing the whole fusion out."""
        return hash(self._origins)

    @functools.cached_property
    def work(self) -> Hashable:
        """Equal for programs that do the same, as those of a model's layers do. They share their kernels."""
        text = mf.write_program(self.fusion)
        return (
            self.device,
            text,
            self._external_steps,
            repr(self.outputs),
            repr((self.signs, self._read_only)),
        )

    @functools.cached_property
    def executor(self) -> mf.Executor:
        if self.ranks is not None:
            return mf.Executor(self.fusion, self.ranks.communicator(), **self.ranks.executor_options)
        return mf.Executor(self.fusion, open_device(self.device))

    def plan(
        self, sizes: Mapping[str, int], calls: mf.TorchCalls, inputs: list[torch.Tensor]
    ) -> mf.TorchRequest:
        """Raises `mf.Error` where the fusion refuses these sizes. Nothing is allocated, compiled or run."""
        dims = {name: sign * sizes[name] for name, sign in self.signs.items()}
        self.executor.planner.output_piece("y0", sizes=dims)  # refused sizes may give no layouts
        layouts = {
            name: ([n.evaluate(dims) for n in shape], [n.evaluate(dims) for n in strides])
            for name, (_, shape, strides) in self.outputs.items()
        }
        request = mf.TorchRequest(dims, self.scalars, layouts, self._read_only)
        calls.plan(inputs, self.executor, request)
        return request
