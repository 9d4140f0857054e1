"""What the Python scripts share: the project's folder and environment, and writing files."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent


class InputError(Exception):
    """A fault that the user can correct; the message says how."""


def require(requirements: str, *modules: str) -> None:
    """Returns if `modules` can be imported; otherwise starts the script again in the environment.

    `requirements` names the file under requirements/ that provides them.
    """
    if all(importlib.util.find_spec(module) for module in modules):
        return
    if os.environ.get("LLMTRAIN_RESTARTED_FOR") == requirements:
        sys.exit(f"{sys.prefix} lacks {' or '.join(modules)}; remove that folder and try again")
    install = 'set -e; source "$0"; python_packages "$1"; printf %s "$venv/bin/python"'
    command = ["bash", "-c", install, str(ROOT / "scripts/common.sh"), requirements]
    python = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    if not python:
        sys.exit(f"could not install requirements/{requirements}.txt")
    os.execve(python, [python, *sys.argv], {**os.environ, "LLMTRAIN_RESTARTED_FOR": requirements})


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[TextIO]:
    """A text file that appears whole or not at all, so that it may be read at any moment."""
    if path.exists() and not path.is_file():  # the rename would remove a device such as /dev/null
        raise OSError(f"{path} is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
