"""What the tests of `meshfuse.torch` share. MESHFUSE_TEST_DEVICE=cuda puts their tensors on a GPU."""

import itertools
import os

import torch

import meshfuse as mf

DEVICE = "cuda" if os.environ.get("MESHFUSE_TEST_DEVICE") == "cuda" and torch.cuda.is_available() else "cpu"


def randn(*shape, **options):
    return torch.randn(*shape, device=DEVICE, **options)


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


def compiled(function, report, dynamic=None, **options):
    options["report"] = report
    return torch.compile(function, backend="meshfuse", fullgraph=True, dynamic=dynamic, options=options)


def check(function, fast, *arguments):
    """Compares the results, their strides, and the gradients."""
    actual, expected = fast(*arguments), function(*arguments)
    torch.testing.assert_close(actual, expected, check_stride=True)
    leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    if leaves:
        upstream = torch.randn_like(expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in (actual, expected)))


def assert_all_fused(report):
    assert report.fused and not report.unsupported and not report.handed_back, str(report)


def steps_of(fusion):
    return [step.kind for step in mf.Planner(fusion).describe().steps]


def allocated_bytes(call):
    """The signed sizes of what PyTorch's CPU allocator gives and takes back."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as trace:
        call()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def peak_bytes(call):
    """Of a warm call."""
    call()
    return max(itertools.accumulate(allocated_bytes(call)))
