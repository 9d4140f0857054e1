import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from harness import BINARY, LOCAL_RANKS

import gpu_check
from checklist import FAILED, MISSED, PASSED, SKIPPED, Checklist, Result
from gpu_cases import CASES, SANITIZED
from project import ROOT


def rehearse(root, out, *arguments):
    variables = {**os.environ, **LOCAL_RANKS, "OUT": str(out), "PYTHON": sys.executable}
    variables.pop("LLMTRAIN", None)
    command = [root / "scripts/gpu-check.sh", "--rehearse", *arguments]
    result = subprocess.run(command, env=variables, cwd=out, capture_output=True, text=True)
    return result, records(out / "gpu-check.jsonl")


def records(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_every_stage_passes_its_rehearsal(tmp_path):
    result, rows = rehearse(ROOT, tmp_path, "--binary", BINARY)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {row["stage"] for row in rows if row["status"] == PASSED} == set(gpu_check.stages())
    assert {case.name for case in CASES} <= {row["check"] for row in rows if row["figures"]}
    assert (tmp_path / "gpu-check.md").read_text() in result.stdout
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.skipif(not shutil.which("orterun"), reason="only Open MPI 4 can be bundled")
def test_two_ranks_run_from_the_bundle(tmp_path):
    archive = tmp_path / "bundle.tar.xz"
    pack = [ROOT / "scripts/bundle.sh", archive, BINARY.parent]
    subprocess.run(pack, env={**os.environ, "XZ_OPT": "-0 -T0"}, check=True)
    subprocess.run(["tar", "-xf", archive], cwd=tmp_path, check=True)
    result, rows = rehearse(tmp_path / "bundle", tmp_path, "ranks")
    assert {row["status"] for row in rows} == {PASSED}, result.stdout + result.stderr
    assert (tmp_path / "bundle/requirements/base.txt").is_file()
    assert f"{tmp_path}/bundle/build/mpirun" in (tmp_path / "gpu-check.log").read_text()


@pytest.mark.parametrize(
    ("environment", "has_h5py", "chosen"),
    [(".venv", True, ".venv"), (".venv", False, "host"), ("cache/llmtrain/venv", True, "host")],
)
def test_only_its_own_environment_with_h5py_replaces_the_hosts_python(
    tmp_path, environment, has_h5py, chosen
):
    """In a folder like the bundle's, which has no CMakeLists.txt."""
    for folder, name, status in [(environment, "python", not has_h5py), ("host", "python3", 0)]:
        python = tmp_path / folder / "bin" / name
        python.parent.mkdir(parents=True)
        python.write_text(f'#!/bin/sh\n[ "$1" != -c ] || exit {status:d}\necho {folder}\n')
        python.chmod(0o755)
    scripts = shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    variables = {"PATH": f"{tmp_path}/host/bin:{os.defpath}", "XDG_CACHE_HOME": tmp_path / "cache"}
    printed = subprocess.check_output([scripts / "gpu-check.sh"], env=variables, text=True)
    assert printed == f"{chosen}\n"


def test_it_carries_on_past_a_program_that_crashes(tmp_path):
    binary = tmp_path / "llmtrain"
    binary.write_text('#!/bin/sh\n[ "$1" = --version ] || { echo illegal address; exit 1; }\n')
    binary.chmod(0o755)
    result, rows = rehearse(ROOT, tmp_path, "dense-7b", "huge", "--binary", binary)
    assert result.returncode == 1
    assert [row["stage"] for row in rows] == ["dense-7b", "dense-7b", "huge"]
    assert {row["status"] for row in rows} == {FAILED}
    assert rows[0]["note"] == "status 1: illegal address"


def test_fp8_is_sanitized_with_and_without_masks():
    in_fp8 = {case.recipe for _, case, precision in SANITIZED if precision == "fp8"}
    assert in_fp8 >= {"maskllm", "pretrain"}


def test_a_hang_is_stopped_and_a_spent_stage_starts_nothing(tmp_path):
    checks = Checklist(tmp_path, "list", "title")
    checks.begin_stage("first", 600)
    checks.check("hangs", lambda: checks.run(["sh", "-c", "echo began; sleep 600"], 1))
    checks.begin_stage("second", 0)
    checks.check("late", lambda: checks.run(["touch", tmp_path / "started"], 60))
    checks.check("broken", lambda: {}["key"])
    checks.check("good", lambda: Result("fine"))
    rows = records(tmp_path / "list.jsonl")
    assert [row["status"] for row in rows] == [FAILED, FAILED, FAILED, PASSED]
    assert rows[0]["note"] == "stopped after 1 s"
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    ("on_gpu", "on_cpu", "status"),
    [
        (1.02, 1.01, PASSED),
        (1.03, 1.01, FAILED),
        (1.002, 1, FAILED),
        (np.nan, 1.01, FAILED),
        (0, 0, FAILED),
    ],
)
def test_accuracy_is_judged_by_the_rounding_of_the_cpu(on_gpu, on_cpu, status):
    runs = [{"same": np.ones(3), "array": x * np.ones(3)} for x in (on_gpu, on_cpu, 1)]
    assert gpu_check.judge_accuracy(*runs).status == status


def test_one_bit_breaks_identity():
    changed = {"array": np.array([1, 1 + 2.0**-23])}
    assert gpu_check.judge_identity(changed, changed).status == PASSED
    assert gpu_check.judge_identity(changed, {"array": np.ones(2)}).status == FAILED


def test_speeds_are_judged_against_their_targets():
    absolute = next(case for case in CASES if not case.relative)
    assert gpu_check.judge_speed(absolute, absolute.must, 0).status == PASSED
    assert gpu_check.judge_speed(absolute, absolute.must - 1, 1).status == MISSED
    relative = next(case for case in CASES if case.relative)
    assert gpu_check.judge_speed(relative, 100 * relative.must, 100).status == PASSED
    assert gpu_check.judge_speed(relative, 100 * relative.must, 101).status == MISSED
    assert gpu_check.judge_speed(relative, 100, 0).status == SKIPPED


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_case_fits_one_h100_at_full_size(case, tmp_path):
    deck = tmp_path / "mock.in"
    deck.write_text(gpu_check.MOCK_DECK)
    keys = [f"run.recipe={case.recipe}", f"model.path={ROOT}/inputs/shapes/{case.shape}.json"]
    command = [BINARY, "check", deck, "--gpu-gib=78", "--host-gib=128", *keys, *case.overrides()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(case.rows % micro == 0 for micro in case.peer_micro_batches)
