"""Errors, dumps, logs and profiles name the model's modules and lines."""

import inspect
import json
import logging

import pytest
import torch
from compiling import DEVICE, compiled, randn, tensor
from torch import nn
from torch._inductor.codecache import output_code_log

import meshfuse as mf
from meshfuse.torch.compiler.rules.registry import RULES, Kind, Rule


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        y = self.fc(x)
        return y.tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


MATMUL, TANH = line_of(Block.forward, "self.fc"), line_of(Block.forward, "tanh")


def train(report):
    compiled(Model().to(DEVICE), report)(randn(2, 4)).backward(randn(2, 4))


def origins_of(fusion):
    return [step.origins for step in mf.Planner(fusion).describe().steps]


def dumps_in(folder, name):
    return "".join(file.read_text() for file in folder.glob(f"{name}.*"))


def test_each_step_of_a_plan_has_its_module_and_line(report):
    train(report)
    forward, backward = report.fusions
    assert origins_of(forward) == [
        [f"aten.mm in layers.0.fc at {MATMUL}"],
        [f"aten.tanh in layers.0 at {TANH}"],
        [f"aten.mm in layers.1.fc at {MATMUL}"],
        [f"aten.tanh in layers.1 at {TANH}"],
    ]
    assert [f"aten.tanh_backward in the backward of layers.1 at {TANH}"] in origins_of(backward)
    assert [f"aten.mm in the backward of layers.1.fc at {MATMUL}"] in origins_of(backward)

    plan = mf.Planner(forward).describe()
    assert "from the input layers.1.fc.weight\n" in str(plan)
    assert f"  from aten.tanh in layers.1 at {TANH}\n" in str(plan)
    steps = json.loads(mf.to_json([plan]))["ranks"][0]["steps"]
    assert [step["origins"] for step in steps] == origins_of(forward)


def test_dumps_have_them(report, tmp_path, monkeypatch):
    names = ["fusion_ir_original", "fusion_ir_math", "segmented_fusion", "host_ir", "cuda_kernel", "repro"]
    monkeypatch.setenv("MESHFUSE_DUMP", ",".join(names))
    monkeypatch.setenv("MESHFUSE_DUMP_DIR", str(tmp_path))
    train(report)
    for name in names:
        assert f"aten.tanh in layers.1 at {TANH}" in dumps_in(tmp_path, name), name
        assert f"in the backward of layers.1 at {TANH}" in dumps_in(tmp_path, name), name


def test_they_are_no_part_of_a_program_or_its_kernels():
    def fusion_from(origin):
        fusion = mf.Fusion()
        fusion.set_origin(origin)
        fusion.output("y", mf.tanh(fusion.input("x", mf.DType.F32, [8])))
        return fusion

    a, b = fusion_from("layer 0"), fusion_from("layer 1")
    assert (origins_of(a), origins_of(b)) == ([["layer 0"]], [["layer 1"]])
    assert mf.write_program(a) == mf.write_program(b)
    assert mf.Planner(a).emit_source() == mf.Planner(b).emit_source()


def test_ranks_may_have_different_ones():
    def rank(communicator):
        fusion = mf.Fusion()
        fusion.set_origin(f"/home/{communicator.rank}/model.py:1")
        axis = fusion.mesh({"dp": 2})["dp"]
        fusion.output("y", -fusion.input("x", mf.DType.F32, [4], shard=[axis]), shard=[None])
        results[communicator.rank] = mf.Executor(fusion, communicator).run({"x": torch.ones(2)})["y"]

    results = {}
    mf.run_in_process(2, rank, device=mf.Device.open(mf.DeviceKind.Emulator))
    assert [torch.from_dlpack(results[i]).tolist() for i in range(2)] == [[-1] * 4] * 2


@torch.library.custom_op("origins_test::cut", mutates_args=())
def cut(x: torch.Tensor) -> torch.Tensor:
    """Ends a fusion."""
    return x.clone()


cut.register_fake(torch.empty_like)


class Lookup(nn.Module):
    def forward(self, x, index):
        return cut(x[index])


def raise_index_errors(function, *arguments):
    for _ in range(2):  # a GPU tells at the next call
        function(*arguments)
        if DEVICE == "cuda":
            torch.cuda.synchronize()


def test_an_index_error_names_the_one_of_equal_layers_that_met_it(report):
    layers = nn.ModuleList(Lookup() for _ in range(4))

    def f(x, indices):
        for layer, index in zip(layers, indices, strict=True):
            x = layer(x, index)
        return x

    fast = compiled(f, report)
    good, bad = tensor([0, 1]), tensor([0, 2])
    with pytest.raises(mf.Error) as error:
        raise_index_errors(fast, randn(2), [good, good.clone(), bad, good.clone()])
    assert str(error.value).startswith(
        f"aten.index in layers.2 at {line_of(Lookup.forward, 'x[index]')}: error:"
    )
    assert len(report.fusions) == 1


def test_an_index_error_lists_the_lookups_of_its_kernel(report):
    words, places = nn.Embedding(4, 8, device=DEVICE), nn.Embedding(2, 8, device=DEVICE)
    fast = compiled(lambda a, b: words(a) + places(b), report)
    with pytest.raises(mf.Error, match="out of range") as error:
        raise_index_errors(fast, tensor([0, 3]), tensor([0, 3]))
    assert "aten.embedding in words at" in str(error.value) and "aten.embedding in places at" in str(
        error.value
    )


def test_an_error_of_pytorchs_between_fusions_names_its_line(report):
    @torch.library.custom_op("origins_test::refuse", mutates_args=())
    def refuse(x: torch.Tensor) -> torch.Tensor:
        raise KeyError

    refuse.register_fake(torch.empty_like)

    def f(x):
        return refuse(x * 2) * 2

    with pytest.raises(KeyError) as error:
        compiled(f, report)(randn(2))
    assert error.value.__notes__ == [f"The op is origins_test.refuse at {line_of(f, 'refuse')}"]


def test_a_refusal_in_planning_names_the_line(report):
    def f(x):
        return torch.nn.functional.pad(x, (0, -x.shape[0] % 4))[: x.shape[0] + 1] * 2

    compiled(f, report, dynamic=True)(randn(6))
    with pytest.raises(mf.Error) as error:
        mf.Planner(report.fusions[0]).describe(sizes={"n0": 8})
    assert f" at {line_of(f, 'pad')}: error:" in str(error.value)


def test_a_bug_in_a_rule_names_the_line(report, monkeypatch):
    monkeypatch.setitem(
        RULES, torch.ops.aten.tanh.default, Rule(lambda result, x: x.no_such_thing, Kind.COMPUTE)
    )
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as error:
        train(report)
    assert error.value.inner_exception.__notes__ == [f"The op is aten.tanh in layers.0 at {TANH}"]


@pytest.mark.skipif(DEVICE == "cuda", reason="there PyTorch's kernel stops the GPU")
def test_an_error_of_pytorchs_inside_a_fusion_names_its_line(report):
    def f(x, index):
        return (x * 2).scatter_reduce(0, index, x, "amax") * 2

    with pytest.raises(RuntimeError, match="out of bounds") as error:
        compiled(f, report)(randn(2), tensor([0, 2]))
    assert report.external
    assert line_of(f, "amax") in "".join([str(error.value), *getattr(error.value, "__notes__", [])])


def test_odd_names_stay_text(report, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHFUSE_DUMP", "cuda_kernel,repro")
    monkeypatch.setenv("MESHFUSE_DUMP_DIR", str(tmp_path))
    names = {"modules": nn.ModuleDict({'é"*/{}\noutput(x0)': nn.Tanh()})}
    exec(compile("f = lambda x: next(iter(modules.values()))(x)", "/a\n#error \x1b[2J\\", "exec"), names)
    compiled(names["f"], report)(randn(2, 4))

    ((origin,),) = origins_of(report.fusions[0])
    assert origin.isprintable() and 'é"*/{}' in origin and origin.endswith(r"/a\n#error \x1b[2J\:1")
    assert dumps_in(tmp_path, "cuda_kernel").splitlines()[0] == f'// from "{origin}"'
    repro = next(tmp_path.glob("repro.*")).read_text()
    assert "#error" in repro and mf.write_program(mf.read_program(repro)).count("output(") == 1

    fusion = mf.Fusion()
    fusion.set_origin("a\rb\n")
    fusion.output("y", -fusion.input("x", mf.DType.F32, [8]))
    assert origins_of(fusion) == [["a?b?"]]


def test_the_profiler_has_a_range_for_each_step(report):
    model, x = compiled(Model().to(DEVICE), report), randn(2, 4)
    model(x).sum().backward()
    with torch.profiler.profile() as profile:
        model(x).sum().backward()
    steps = [event.name for event in profile.events() if event.name.startswith("step ")]
    assert len(steps) == sum(len(origins_of(fusion)) for fusion in report.fusions)
    assert f"step 3 (kernel step3_pointwise) from aten.tanh in layers.1 at {TANH}" in steps
    assert any(step.endswith(f"from aten.mm in the backward of layers.0.fc at {MATMUL}") for step in steps)


def test_output_code_shows_the_graph_the_steps_and_the_kernels(report):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    output_code_log.addHandler(handler)
    try:
        train(report)
        assert not records
        torch.compiler.reset()
        torch._logging.set_logs(output_code=True)
        train(report)
    finally:
        torch._logging.set_logs()
        output_code_log.removeHandler(handler)
    forward, backward = (record.getMessage() for record in records)
    assert "def forward(self" in forward and "self.fusion0(" in forward
    assert f"from aten.tanh in layers.1 at {TANH}" in forward and "void step3_pointwise(" in forward
    assert f"from aten.tanh_backward in the backward of layers.0 at {TANH}" in backward
