"""Replays the manual's `console` blocks, and compares what they print with what the page shows.

A block whose first line is a comment with a file's name, such as `# train.py`, is saved under that name
first. In the output that a page shows, `...` stands for any text.
"""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import meshfuse as mf
import readme_picture

ROOT = Path(__file__).resolve().parents[2]
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if "```console\n" in page.read_text()]


def shell(command, folder):
    programs = [Path(mf.__file__).parent / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    environment = os.environ | {"PATH": os.pathsep.join(map(str, programs))}
    return subprocess.run(
        command, shell=True, cwd=folder, env=environment, text=True, capture_output=True, timeout=600
    )


def replay(text, folder):
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if name := re.match(r"# (\w+\.(?:fusion|py))\b", block):
            with (folder / name[1]).open("a") as file:
                file.write(block)
        elif language == "console":
            for exchange in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, _, shown = exchange.partition("\n")
                done = shell(command, folder)
                refused = "error: " in shown
                assert done.returncode == int(refused), f"{command}\n{done.stderr}"
                printed = done.stderr if refused else done.stdout
                matches = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
                assert matches, f"`{command}` printed:\n{printed}\nbut the page shows:\n{shown}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_shows_what_its_commands_print(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    replay(page.read_text(), tmp_path)


def test_other_output_than_is_shown_fails(tmp_path):
    with pytest.raises(AssertionError, match="but the page shows"):
        replay("```console\n$ echo loss 0.9\nloss ...1\n```", tmp_path)


@pytest.mark.parametrize(("flags", "communication"), [("", "all_gather"), ("--peer-memory", "copy")])
def test_the_readmes_example_matches_the_reference(flags, communication, tmp_path):
    """Small enough to emulate, and forced into the chunks that the picture shows at its full size."""
    (tmp_path / "block.fusion").write_text(readme_picture.readme_program())
    run = "meshfuse run block.fusion --device emulator --check --set t=16 --set d=16"
    done = shell(f"MESHFUSE_FORCE=chunked_matmuls {run} {flags}", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "y matches the reference" in done.stdout and f"({communication} of" in done.stdout


def test_the_readmes_picture_has_todays_predictions():
    for title in readme_picture.titled_plans():
        assert title in readme_picture.PICTURE.read_text(), "run benchmarks/readme_picture.py"
