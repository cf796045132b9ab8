"""Both compilers' steps are counted by the same rules, which give the known answer for a small function."""

import json
import subprocess
import sys

import pytest

from suite import FOLDER
from training_step import page

# In a process of its own, since another test here imports Triton for its interpreter.
COUNT = """
import json, torch
from training_step import measures

table, weight = torch.empty(50000, 256), torch.empty(256, 128)
rows = torch.zeros(4096, dtype=torch.int64)
function = lambda: (table[rows].sin() @ weight)[:, :64].tanh()
graphs = {side: measures.steps_of(function, side, from_data=0) for side in ("meshfuse", "inductor")}
print(json.dumps({side: [(x.kind, x.read, x.written) for x in steps] for side, (steps,) in graphs.items()}))
"""


def test_a_gather_a_matmul_and_a_slice_move_what_they_must():
    done = subprocess.run([sys.executable, "-c", COUNT], cwd=FOLDER, check=True, stdout=subprocess.PIPE)
    gathered, product = 4096 * 256 * 4, 4096 * 128 * 4
    expected = [
        ["kernel", 4096 * 8 + gathered, gathered],
        ["library", gathered + 256 * 128 * 4, product],
        ["kernel", product // 2, product // 2],
    ]
    assert json.loads(done.stdout) == {"meshfuse": expected, "inductor": expected}


@pytest.mark.parametrize(("launches", "verdict"), [(2, "met"), (3, "**missed**")])
def test_a_target_is_judged(launches, verdict):
    step = ["kernel", "a name", 1, 1]
    results = {
        "steps meshfuse gpt2": {"forward": [step] * launches},
        "steps inductor gpt2": {"forward": [step], "backward": [step, ["collective", "not a launch", 1, 1]]},
    }
    row = page.blocks(results)["summary"].splitlines()[2]
    assert [cell.strip() for cell in row.split("|")[3:7]] == [
        str(launches),
        "2",
        f"{launches / 2:.3f}",
        verdict,
    ]
