"""The manual's tables are those of the recorded results, and a summary shows the case that misses."""

import json

import pytest

import without_gpu_tables
from suite import FOLDER


@pytest.fixture
def results():
    return json.loads((FOLDER / "results/without_gpu.json").read_text())


def rows_of(table):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]


def test_each_table_stands_once_as_it_was_recorded(results):
    docs = FOLDER.parent / "docs"
    pages = (docs / "performance.md").read_text() + (docs / "benchmark_tables.md").read_text()
    for part, tables in without_gpu_tables.TABLES.items():
        for name, render in tables.items():
            assert pages.count(f"<!-- {name} -->\n\n{render(results[part])}\n\n<!-- end -->") == 1, name


def test_a_summary_shows_the_worst_case():
    good = {"instructions": 7, "traffic": 1, "registers": 32, "bytes_in_flight": 64 << 10}
    good |= {"local_bytes": 0, "bank_conflicts": 0}
    bad = good | {"instructions": 70, "traffic": 1.5, "registers": 99, "bytes_in_flight": 16 << 10}
    triton = {"instructions": 10}
    code = {"rope": {"meshfuse": good, "triton": triton}, "softmax": {"meshfuse": bad, "triton": triton}}
    instructions = rows_of(without_gpu_tables.instructions_by_group(code))
    assert instructions == [["workloads", "1 of 2", "200%, softmax", "1 of 2"]]
    assert rows_of(without_gpu_tables.resources_by_group(code)) == [
        ["workloads", "1 of 2", "1.50", "99", "16"]
    ]
