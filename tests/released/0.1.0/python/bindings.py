"""The package without PyTorch. core.pyi lists every name; this checks how they behave."""

import copy
import json
from pathlib import Path

import numpy as np

import meshfuse as mf

PROGRAMS = Path(__file__).resolve().parents[1] / "programs"
device = mf.Device.open(kind=mf.DeviceKind.Emulator, ordinal=-1, arch="sm_90")


def refusal(work):
    try:
        work()
    except mf.Error as error:
        assert isinstance(error, RuntimeError)
        return str(error)
    raise AssertionError("it was not refused")


def scaling(ranks):
    f = mf.Fusion()
    (d,) = f.mesh({"d": ranks}).axes
    x = f.input("x", mf.DType.F32, [f.dim("n", 6)], shard=[d])
    f.output("y", x * f.scalar("a", 2.0), shard=[d])
    return f


def operators():
    f = mf.Fusion()
    n = f.dim("n", default=7)
    assert (-(n + 1) * 2 - n // 2 + 9 % n).evaluate() == -17 and mf.Size(3).constant == 3
    assert mf.smaller(n, 3).evaluate({"n": 2}) == 2 and repr(mf.larger(2, 3)) == "3"
    assert (n / 2).is_number and (f.number(1) + 2).constant == 3

    def results(i, m):
        arithmetic = [-i, abs(i), 1 + i, 1 - i, 2 * i, i // 2, i % 3, i**2, ~i, i & 6, 1 | i, i ^ 5]
        return [*arithmetic, i / 2, i == 1, i != 1, i < 1, i <= 1, i > 1, i >= 1, m @ m]

    inputs = {"i": np.arange(-3, 4, dtype=np.int32), "m": np.arange(4, dtype=np.float32).reshape(2, 2)}
    i, m = f.input("i", mf.DType.I32, [n]), f.input("m", mf.DType.F32, [2, 2])
    for position, result in enumerate(results(i, m)):
        f.output(str(position), result)
    outputs = mf.evaluate_reference(f, inputs, sizes={"n": 7}, scalars={})
    for position, expected in enumerate(results(**inputs)):
        assert np.array_equal(np.from_dlpack(outputs[str(position)]), expected), position
    assert "where" in refusal(lambda: bool(i))


def declarations():
    f = mf.Fusion()
    f.set_origin("model.py:1:1")
    mesh = f.mesh({"a": 2, "b": 2}, devices=[3, 2, 1, 0], name="grid")
    a, b = mesh["a"], mesh["b"]
    x = f.input("x", mf.DType.F32, [8, 3], shard=[mf.cyclic(a, 2), None], mesh=mesh, strides=[8, 1], offset=1)
    p = f.input("p", mf.DType.F32, [8, 3], partial=[b], order=[1, 0])
    y = mf.reshard(p, [[a, b], None], partial=[], mesh=mesh)
    f.output("y", y, shard=[[a, b], None], partial=[], mesh=mesh, order=[1, 0])
    f.output("z", x + mf.sum(x, dim=[1], keepdim=True), into=x)

    read = mf.read_program(mf.write_program(copy.copy(f)), {}, "f.fusion")
    assert read.world_size == 4 and read.inputs[1].order == [1, 0] and read.outputs[1].into == "x"
    assert mf.read_program_file(PROGRAMS / "bias_gelu.fusion", {"t": 6}).default_sizes == {"t": 6}
    assert refusal(lambda: mf.read_program("y = exp(x)", file_name="bad")).startswith("bad:1:9: error: ")


def planning():
    planner = mf.Planner(scaling(2), strict_communication=True)
    links = mf.LinkModel()
    links.memory_bandwidth = 3e9
    plan = planner.describe(1, "sm_80", {"n": 5}, links)
    assert (plan.rank, plan.arch, plan.links.memory_bandwidth) == (1, "sm_80", 3e9)
    assert plan.steps[0].tensors[0].accesses[0].reason in str(plan) and "digraph" in mf.to_dot(plan)
    assert len(json.loads(mf.merge_json_reports([mf.to_json([plan])] * 2))["ranks"]) == 2
    assert b"__global__" in planner.emit(mf.EmitFormat.Cuda, 1, "sm_80", {"n": 5})[0].code
    assert "__global__" in planner.emit_source(1, "sm_80", {"n": 5})

    pieces = [planner.input_piece("x", rank, {"n": 5}) for rank in range(2)]
    assert [(run.begin, run.end) for run in pieces[1].indices[0]] == [(3, 5)]
    whole = np.arange(5, dtype=np.float32)
    joined = mf.join_pieces(pieces, [mf.cut_piece(whole, piece) for piece in pieces])
    assert np.array_equal(np.from_dlpack(joined), whole)


def calls():
    executor = mf.Executor(scaling(1), device, strict_communication=True, check_ranks_every_call=True)
    whole = np.arange(6, dtype=np.float32)
    x, y = mf.upload(device, whole, strides=[1], offset=0), mf.upload(device, whole)
    stream = device.create_stream()
    asked = []

    def allocator(size):
        asked.append(size)
        return mf.upload(device, np.zeros(size, np.uint8))

    def factor_of(tensor):
        return np.from_dlpack(mf.download(device, tensor, stream.handle))[1]

    outputs = executor.run(
        {"x": x}, sizes={"n": 6}, scalars={"a": 3.0}, stream=stream.handle, allocator=allocator
    )
    executor.synchronize(stream.handle)
    assert factor_of(outputs["y"]) == 3 and asked
    executor.run_into({"x": x}, {"y": y}, workspace=allocator(256))
    executor.synchronize()
    assert factor_of(y) == 2 and executor.layout({"x": x}).outputs["y"].shape == [6]
    assert executor.statistics.plans >= 1 and executor.outputs[0].name == "y"

    call = executor.bind({"x": x})
    call.set_input("x", x)
    call.set_output("y", y)
    call.set_scalar("a", 5.0)
    call.set_stream(stream.handle)
    call.run()
    assert factor_of(y) == 5 and call.outputs["y"].address == y.address
    assert call.describe().steps[0].kind == "kernel" and call.profile().steps[0].measured_seconds is not None
    trials = []
    assert call.tune(1, trials.append).seconds == min(trial.seconds for trial in trials)


def ranks():
    f = scaling(2)
    inputs = mf.random_inputs(f, 1)

    def body(communicator):
        assert communicator.all_gather_host(b"%d" % communicator.rank) == [b"0", b"1"]
        executor = mf.Executor(f, communicator)
        whole, pieces = executor.gather(executor.run(executor.scatter(inputs)))
        if executor.rank == 0:
            assert len(pieces) == 2 and mf.compare_with_reference(f, inputs, whole)[0].mismatches == 0

    mf.run_in_process(2, body, device, 250)
    first, second = mf.connect_in_process(2, device=device, timeout=250)
    first.abort("a reason")
    assert "a reason" in refusal(lambda: second.all_gather_host(b""))
    assert "pigeons" in repr(mf.connect(0, 1, lambda *_: None, None, "pigeons", device, 250))


for check in (operators, declarations, planning, calls, ranks):
    check()
