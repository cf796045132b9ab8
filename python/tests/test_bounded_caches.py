"""What meshfuse.torch keeps of shapes that do not come again."""

import gc

import torch
from compiling import randn

from meshfuse.torch import distribute, fusion
from meshfuse.torch.bounded_dict import BoundedDict
from meshfuse.torch.distribution import module
from meshfuse.torch.function import fused_function
from meshfuse.torch.function.program import Program


def living_programs():
    gc.collect()
    return sum(type(x) is Program for x in gc.get_objects())


def test_the_first_entry_goes_however_often_it_is_used():
    kept = BoundedDict(2)
    for key in "abac":
        kept[key] = kept.get(key, 0) + 1
    assert kept == {"b": 1, "c": 1}


def test_a_function_drops_its_oldest_program_and_builds_it_again(monkeypatch):
    monkeypatch.setattr(fused_function, "_MOST_PROGRAMS", 2)
    traced, before = [], living_programs()

    @fusion
    def double(x):
        traced.append(x.shape[0].constant)
        return x * 2

    for length in (3, 5, 7, 5, 3):
        double.executor(randn(length))
    assert traced == [3, 5, 7, 3]
    assert living_programs() - before <= 2


def test_a_distributed_module_drops_its_oldest_trace(monkeypatch):
    monkeypatch.setattr(module, "_MOST_KINDS_OF_ARGUMENTS", 1)
    negate, before = distribute(torch.neg), living_programs()
    for length in (3, 5, 3):
        x = randn(length)
        assert torch.equal(negate(x), -x)
        assert living_programs() - before <= 1
