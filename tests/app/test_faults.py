"""One rank of four fails or stalls, and the whole job ends with the cause."""

import os
import signal
import socket

import pytest
from harness import (
    ALL_RECIPES,
    FAILED,
    STOPPED,
    WITHOUT_SHARED_MEMORY,
    describe_model,
    on_rank,
    random_ids,
    tiny_job,
)

from soak import soak
from test_megatron import write_pair

HOST = socket.gethostname()


@pytest.fixture
def job(tmp_path):
    job = tiny_job(tmp_path, "pretrain")
    job.set({"schedule.steps": 10**9, "validation.every": 0, "run.log_every": 2})
    return job


def test_one_rank_cannot_allocate(job):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
    job.set({"model.path": describe_model(job.folder / "large", **sizes), "model.init": "random"})
    job.set({"parallel.shard": "none", "parallel.tensor": 1, "schedule.steps": 1})
    run = job.train(ranks=4, launcher=on_rank(2, "ulimit -d 500000"), status=FAILED)
    assert run.stderr.count("out of host memory") == 1
    assert f"rank 2 on {HOST}" in run.stderr


def test_one_rank_cannot_read(job):
    own = job.folder / "own"
    own.mkdir()
    for folder in (job.folder, own):
        write_pair(folder / "corpus", [161], random_ids(161))
    for name in ("job.in", "valid.jsonl"):
        (own / name).symlink_to(job.folder / name)
    job.set({"data.files": "corpus", "data.cache": job.folder / "cache"})
    with job.start(ranks=4, launcher=on_rank(1, "cd own"), into=job.folder / "run") as process:
        process.wait_for_output("step 2 ")
        os.truncate(own / "corpus.bin", 0)
        run = process.finish(FAILED)
    assert "corpus.bin: ends early" in run.stderr
    assert f"rank 1 on {HOST}" in run.stderr


def test_one_rank_cannot_write_its_part_of_a_checkpoint(job):
    job.train("run.stop_at=1", status=STOPPED)
    run = job.train(
        "checkpoint.every=2",
        ranks=4,
        launcher=on_rank(3, "ulimit -f 32"),
        env=WITHOUT_SHARED_MEMORY,
        status=FAILED,
    )
    assert f"step-000002.h5.partial: cannot write: File too large (rank 3 on {HOST})" in run.stderr
    assert [file.name for file in run.path.glob("checkpoints/*")] == ["step-000001.h5"]


def test_a_frozen_rank_is_named_within_the_deadline(job):
    launcher = on_rank(2, "echo $$ >victim")
    with job.start("parallel.timeout_minutes=0.05", ranks=4, launcher=launcher) as process:
        process.wait_for_output("step 2 ")
        os.kill(int((job.folder / "victim").read_text()), signal.SIGSTOP)
        run = process.finish(FAILED)
    assert run.stderr.count("the job has stalled in update ") == 1
    assert (
        f"(parallel.timeout_minutes): rank 2 on {HOST} is dead, frozen or cut off\n" in run.stderr
    )
    again = job.train("run.stop_at=1", status=STOPPED)
    assert not list(again.path.glob("*.partial"))


def test_a_rank_that_blocks_on_a_file_is_named_with_its_phase(job):
    note = job.train("run.stop_at=1", status=STOPPED).path / "newest-checkpoint"
    note.unlink()
    os.mkfifo(note)
    run = job.train("parallel.timeout_minutes=0.05", ranks=4, status=FAILED)
    assert f": rank 0 on {HOST} is blocked in start-up\n" in run.stderr


def test_a_job_that_was_suspended_carries_on(job):
    with job.start("parallel.timeout_minutes=0.03", ranks=2) as process:
        process.wait_for_output("step 2 ")
        process.suspend_ranks(seconds=2.5)
        (process.run_folder / "stop").touch()
        process.finish(STOPPED)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_kills_at_random_moments_leave_no_trace(tmp_path, recipe):
    soak(tmp_path, kills=3, seed=ALL_RECIPES.index(recipe), recipes=[recipe])
