"""What the Python scripts share: the project's folder and its virtual environment."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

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
