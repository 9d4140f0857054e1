"""An installed llmtrain, away from the project and on other processors."""

import os
import platform
import shutil
import subprocess

import numpy as np
import pytest
from harness import BINARY, FAILED, MODELS, REFUSED, Process, llmtrain


def run(*words, cwd=None):
    result = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module", params=["installed", "packed"])
def prefix(request, tmp_path_factory):
    """Moved after its installation."""
    if not (BINARY.parent / "CPackConfig.cmake").exists():
        pytest.skip("the binary is not in its build folder")
    folder = tmp_path_factory.mktemp("install")
    if request.param == "installed":
        run("cmake", "--install", BINARY.parent, "--prefix", folder / "first/llmtrain")
    else:
        run("cpack", "--config", BINARY.parent / "CPackConfig.cmake", "-B", folder, cwd=folder)
        shutil.unpack_archive(next(folder.glob("llmtrain-*.tar.gz")), folder / "first")
    return next((folder / "first").iterdir()).rename(folder / "a place")


def test_it_trains_and_its_scripts_work(prefix, job):
    scripts = prefix / "share/llmtrain/scripts"
    assert (scripts / "../build/llmtrain").samefile(prefix / "bin/llmtrain")
    with Process([prefix / "bin/llmtrain", "job.in"], job.folder, None) as process:
        assert process.finish().printed_steps() == [1, 2, 3, 4, 5, 6]
    for script in scripts.glob("*.*"):
        if os.access(script, os.X_OK):
            assert len(run(script, "--help").splitlines()) > 2

    words = [prefix / "bin/llmtrain", "check", "job.in", "model.path=no/such-model"]
    with Process(words, job.folder, None) as process:
        assert f"'{scripts}/fetch.py' no/such-model" in process.finish(REFUSED).stderr


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("e", ["eval", "export"]),
        ("jo", ["job.in"]),
        ("check ", ["job.in"]),
        ("keys sp", ["speculator"]),
        ("check job.in --g", ["--gpu-gib", "--gpu"]),
        ("job.in optimizer.bet", ["optimizer.beta1=", "optimizer.beta2="]),
        ("job.in data.files = ", []),
    ],
)
def test_the_shell_completes(prefix, job, line, offers):
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _llmtrain "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    completion = prefix / "share/bash-completion/completions/llmtrain"
    words = [prefix / "bin/llmtrain", *line.split(" ")]
    assert run("bash", "-c", script, completion, *words, cwd=job.folder).split() == offers


@pytest.fixture
def emulator():
    if platform.machine() != "x86_64" or "AVX2 and" not in llmtrain("--version").stdout:
        pytest.skip("not a portable build for x86")
    return shutil.which("qemu-x86_64") or pytest.skip("qemu-user is not installed")


def test_it_trains_on_a_processor_without_avx512(emulator, each_job):
    each_job.set({"model.path": MODELS / "mixtral", "schedule.steps": 2})
    older = each_job.train(launcher=[emulator, "-cpu", "Haswell"], into="older").log()
    np.testing.assert_allclose(older["train/loss"], each_job.train().log()["train/loss"], rtol=1e-5)


def test_a_processor_without_avx2_is_named(emulator, job):
    refusal = job.train(launcher=[emulator, "-cpu", "Nehalem"], status=FAILED).stderr
    assert "lacks AVX2" in refusal and "-DLLMTRAIN_CPU=" in refusal
