import os
import shutil
import subprocess

import pytest

from project import ROOT

SHELL_SCRIPTS = [s.name for s in sorted(ROOT.glob("scripts/*.sh")) if os.access(s, os.X_OK)]


def run(script, argument, folder):
    command = [ROOT / "scripts" / script, argument]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    "script", [*SHELL_SCRIPTS, "bench.py", "convert.py", "fetch.py", "render_chat.py", "report.py"]
)
def test_help_works_from_any_folder(script, tmp_path):
    result = run(script, "--help", tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) > 2


def test_a_copy_outside_the_project_needs_no_home(tmp_path):
    scripts = shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    command, no_home = [scripts / "gpu-check.sh", "--help"], {"PATH": os.environ["PATH"]}
    assert "stages:" in subprocess.check_output(command, env=no_home, text=True)


@pytest.mark.parametrize("script", ["test.sh", "lint.sh", "local-slurm.sh", "bench.py"])
def test_a_wrong_argument_is_refused(script, tmp_path):
    result = run(script, "nonsense", tmp_path)
    assert result.returncode == 2
    assert script in result.stderr
