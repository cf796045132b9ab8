"""Under torch.compile, writes to inputs happen in place, as those of an optimizer do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiling import DEVICE, assert_all_fused, check, compiled, peak_bytes, randn, steps_of, tensor
from torch.utils._pytree import tree_leaves

import meshfuse as mf
from meshfuse.torch.compiler.tracing.foreach import foreach_decompositions


def check_writes(function, fast, *arguments):
    """Compares the results, and what each leaves in its arguments."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    torch.testing.assert_close((fast(*ours), ours), (function(*theirs), theirs))


def bytes_moved(report):
    return sum(step.bytes_moved for x in report.fusions for step in mf.Planner(x).describe().steps)


PLACES = {
    "positions": lambda i: (slice(None), slice(None), i[:1]),
    "a position for each sequence": lambda i: (torch.arange(2, device=DEVICE), slice(None), i),
    "adjacent indices": lambda i: (slice(None), i % 2, i),
    "a slice": lambda i: (slice(None), slice(None), slice(3, 4)),
    "a row": lambda i: (slice(None), slice(None), -2),
    "a corner": lambda i: (1, slice(None), slice(3, 5)),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_cache_write_touches_only_its_rows(name, report):
    def function(cache, row, i):
        cache[PLACES[name](i)] = row * 2

    cache = randn(2, 2, 512, 8)
    check_writes(function, compiled(function, report), cache, randn(8), tensor([7, -9]))
    assert_all_fused(report)
    assert bytes_moved(report) < cache.nbytes / 20


def test_a_reader_in_a_later_fusion_reads_the_input(report):
    def function(cache, rows, i):
        cache[:, i] = rows
        return F.dropout(cache[:, :8], 1.0) + torch.rand_like(cache[0, 0]).floor() + cache[:, 7:8]

    cache = randn(2, 512, 8)
    check_writes(function, compiled(function, report), cache, randn(2, 1, 8), tensor([7]))
    assert bytes_moved(report) < cache.nbytes / 10


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def keep_the_old_value(a, b):
    old = a * 1
    a += b.t()
    return old, torch.rand_like(a).floor() + old + a


def return_the_new_value(a, b):
    new = a + b
    a.copy_(new)
    return new, new[1]


def transpose_itself(a, b):
    a.copy_(a.t().clone())
    b.mul_(a)


def write_with_gaps(a, b):
    a[::2, 1:].add_(b[1::2, 1:]).cumprod_(0)
    return a.sum(0)


@pytest.mark.parametrize(
    "function", [swap, keep_the_old_value, return_the_new_value, transpose_itself, write_with_gaps]
)
def test_old_and_new_values_are_kept_apart(function, report):
    check_writes(function, compiled(function, report), randn(4, 4), randn(4, 4))
    a = randn(4, 4)
    for result in tree_leaves(compiled(function, report)(a, randn(4, 4))):
        assert result is None or result.untyped_storage().data_ptr() != a.data_ptr()


def test_arguments_that_overlap_or_have_gaps(report):
    def function(a, b):
        a += 1
        b *= a

    fast = compiled(function, report)
    for pick in [lambda x: (x[:, :3], x[:, 3:]), lambda x: (x[:, :3], x[:, 3:].neg())]:
        check_writes(
            lambda x, pick=pick: function(*pick(x)), lambda x, pick=pick: fast(*pick(x)), randn(4, 6)
        )


def test_running_statistics_are_updated_in_training(report):
    ours = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.InstanceNorm1d(3, affine=True)).to(DEVICE)
    theirs = copy.deepcopy(ours)
    x = randn(5, 3, 4, requires_grad=True)
    gradients = [torch.autograd.grad(f(x).sin().sum(), x) for f in (compiled(ours, report), theirs)]
    torch.testing.assert_close((gradients[0], ours.state_dict()), (gradients[1], theirs.state_dict()))
    assert_all_fused(report)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: torch.optim.AdamW(x, foreach=True, amsgrad=True),
        lambda x: torch.optim.Adam(x, foreach=False, weight_decay=0.1),
        lambda x: torch.optim.SGD(x, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
    ],
    ids=["adamw", "adam without foreach", "sgd"],
)
def test_a_clipped_optimizer_step_takes_few_launches_and_no_copies(build, report):
    ours = [randn(40 + i, 64, requires_grad=True) for i in range(4)]
    theirs = copy.deepcopy(ours)

    def stepper(parameters):
        optimizer = build(parameters)

        def step():
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()

        return step

    fast = torch.compile(stepper(ours), backend="meshfuse", options={"report": report})
    step = stepper(theirs)
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        fast()
        step()
    torch.testing.assert_close(ours, theirs)
    assert_all_fused(report)
    for fusion in report.fusions:
        assert len(steps_of(fusion)) <= 3
        assert mf.Planner(fusion).describe().workspace_bytes < ours[0].nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_foreach_op_is_its_op_on_each_tensor(dtype):
    def example(parameter):
        kind = str(parameter.type)
        if kind == "List[Tensor]":
            return [torch.rand(shape, dtype=dtype) + 0.1 for shape in [(3, 2), (4,)]]
        if kind == "Tensor":
            return torch.tensor([0.5, 2.0] if parameter.name == "scalars" else 0.5)
        return {"List[number]": [0.5, 2], "number": 1.5, "bool": False}.get(kind)

    table = foreach_decompositions()
    assert len(table) > 70
    for op, decomposition in table.items():
        args = [example(x) for x in op._schema.arguments if not x.kwarg_only]
        # The CPU's addcmul rounds to bf16 at each step.
        tolerance = {"atol": 0.03, "rtol": 0.02} if dtype == torch.bfloat16 else {}
        torch.testing.assert_close(decomposition(*args), op(*args), equal_nan=True, **tolerance, msg=str(op))


@pytest.mark.parametrize(("count", "fills"), [(3, 1), (9, 2)])
def test_index_adds_in_a_row_copy_their_table_once(count, fills, report):
    def function(table, rows, indices):
        for index in indices:
            table = table.index_add(1, index, rows[:, : len(index)].sin())
        return table

    table, indices = randn(2, 1024), [torch.randint(4, (1 + i % 3,), device=DEVICE) for i in range(count)]
    check(function, compiled(function, report), table, randn(2, 3), indices)
    assert bytes_moved(report) // table.nbytes == 2 * fills


@torch.library.custom_op("meshfuse_tests::store_row", mutates_args=["cache"])
def store_row(cache: torch.Tensor, row: torch.Tensor, position: int) -> None:
    cache[position] = row


def test_a_custom_op_writes_to_an_input_without_a_copy(report):
    def function(cache, row):
        before = cache[0].sum()
        store_row(cache, row * 2, 0)
        between = cache[:2].sum()
        store_row(cache[1:], row.sin(), 0)
        return before, between, cache[:2].sum()

    fast, cache, row = compiled(function, report), randn(512, 8), randn(8)
    check_writes(function, fast, cache, row)
    assert not report.higher_order
    if DEVICE == "cpu":
        assert peak_bytes(lambda: fast(cache, row)) < cache.nbytes / 10


@pytest.mark.filterwarnings("ignore::meshfuse.torch.SlowPathWarning")
def test_a_custom_op_gets_a_copy_of_an_input_that_it_also_reads(report):
    def function(cache):
        store_row(cache, cache[1], 0)

    check_writes(function, compiled(function, report), randn(4, 8))
    assert report.higher_order


def attend(query, keys):
    return F.scaled_dot_product_attention(query[None], keys[None], keys[None])


def write_and_read_each_layer(cache, rows, i):
    for layer in cache:
        layer.index_copy_(1, i, rows)
        rows = attend(rows, layer)[0]
    return rows


def write_and_read_each_slice(cache, rows, i):
    for layer in cache:
        layer[:, 5:6] = rows
        rows = attend(rows, layer[:, :6])[0]
    return rows


def write_twice_and_keep_what_was_there(cache, rows, i):
    before = cache[:, :, i]
    cache[:, :, i] = rows
    cache[:, :, i + 1] += rows
    i += 1
    return before


def write_through_odd_views(cache, rows, i):
    cache.transpose(1, 2)[1, i] = rows[:, 0]
    cache[:, :, ::256] = rows
    cache[0, 0].diagonal().add_(1)


def write_with_an_op_that_meshfuse_lacks(cache, rows, i):
    cache.scatter_reduce_(2, i.expand(1, 4, 1, 8), rows[None], "amax")


def write_a_number(cache, rows, i):
    cache[:, :, -i] = 3.0


def shift_some_rows(cache, rows, i):
    cache[:, :, 1:5] = cache[:, :, :4].clone()


def copy_a_row(cache, rows, i):
    cache[1, :, 3] = cache[0, :, 4]


def return_a_view_of_what_is_written(cache, rows, i):
    cache[:, :, 5:6] += rows
    return cache[:, :, :6]


@pytest.mark.parametrize(
    "function",
    [
        write_and_read_each_layer,
        write_and_read_each_slice,
        write_twice_and_keep_what_was_there,
        write_through_odd_views,
        write_with_an_op_that_meshfuse_lacks,
        write_a_number,
        shift_some_rows,
        copy_a_row,
        return_a_view_of_what_is_written,
    ],
)
def test_writes_to_parts_of_an_input_make_no_copy_of_it(function, report):
    fast, cache, rows, i = compiled(function, report), randn(2, 4, 512, 8), randn(4, 1, 8), tensor([7])
    check_writes(function, fast, cache, rows, i)
    if DEVICE == "cpu":
        assert peak_bytes(lambda: (fast(cache, rows, i), rows.clone())) < cache.nbytes / 10


def test_arguments_that_interleave_are_written_in_place(report):
    def function(keys, values, rows, i):
        keys[:, i] = rows
        values[:, i] = rows * 2

    def on_halves(run):
        return lambda cache, *others: run(*cache.unbind(1), *others)

    fast, arguments = on_halves(compiled(function, report)), (randn(4, 2, 512, 8), randn(8), tensor([7]))
    check_writes(on_halves(function), fast, *arguments)
    if DEVICE == "cpu":
        assert peak_bytes(lambda: fast(*arguments)) < arguments[0].nbytes / 10


def test_a_part_is_not_written_early_where_the_old_value_is_saved(report):
    def function(cache, w, i):
        y = (cache[1] * 1) @ w
        cache[1][:, i] = 2.0
        return y

    cache, w = randn(2, 4, 4), randn(4, 4, requires_grad=True)
    runs = [f(cache.clone(), w, tensor([1])) for f in (compiled(function, report), function)]
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), w)) for y in runs))


def test_a_row_is_written_at_an_index_from_data(report):
    def function(x, i):
        y = x.clone()
        y[i.item()] = 3
        x[i.item()] += 1
        return y

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        fast = compiled(function, report)
        for i in 1, -1:
            check_writes(function, fast, randn(4, 2), tensor(i))


@pytest.mark.filterwarnings("ignore::meshfuse.torch.SlowPathWarning")
def test_index_adds_are_not_merged_past_a_custom_ops_write(report):
    def function(table, rows, others, i):
        table = table.index_add(0, i, rows)
        store_row(rows, others[0], 0)
        return table.index_add(0, i, others)

    check_writes(function, compiled(function, report), randn(4, 2), randn(2, 2), randn(2, 2), tensor([0, 1]))


def test_an_index_add_reads_its_rows_before_a_later_write(report):
    def function(table, rows, index):
        table = table.index_add(0, index, rows)
        store_row(rows, table[0] + 100, 0)
        return table.index_add(0, index, rows)

    check_writes(function, compiled(function, report), randn(4, 3), randn(2, 3), tensor([1, 2]))
