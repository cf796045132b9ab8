"""The `meshfuse` command, which the package holds as a native program."""

import os
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    os.execv(Path(__file__).parent / "bin" / "meshfuse", ["meshfuse", *sys.argv[1:]])


if __name__ == "__main__":
    main()
