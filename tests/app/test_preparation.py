"""Tokenising that is killed, stopped or done by two jobs at once."""

import gzip
import json
import os
import signal

import pytest
from harness import (
    FAILED,
    FINISHED,
    ROOT,
    STOPPED,
    assert_identical,
    describe_model,
    read_arrays,
    tiny_job,
)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A source of several parts in plain and compressed files, and the dataset that it gives."""
    folder = tmp_path_factory.mktemp("source")
    text = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    records = "".join(json.dumps({"text": line}) + "\n" for line in text.split("\n\n"))
    for number in range(6):
        content = (f'{{"text": "{number}"}}\n' + records * (4_500_000 // len(records) + 1)).encode()
        if number % 2:
            (folder / f"text-{number}.jsonl.gz").write_bytes(gzip.compress(content, 0))
        else:
            (folder / f"text-{number}.jsonl").write_bytes(content)
    job = tiny_job(folder, "pretrain")
    job.set({"model.path": describe_model(folder / "model", tokenizer="byte-level")})
    job.set({"model.init": "random", "data.files": folder / "text-*", "data.valid_files": None})
    job.set({"data.split": 1, "data.cache": "cache"})
    job.call("prepare")
    return job.settings, dataset_of(job)


@pytest.fixture
def job(job, prepared, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    job.set(prepared[0])
    return job


def dataset_of(job):
    (dataset,) = (job.folder / "cache").iterdir()
    return read_arrays(dataset)


def parts_of(job):
    return sorted(job.folder.glob("cache/*.partial/*.part"))


def freeze_after_a_part(job, process):
    process.wait_until(lambda: parts_of(job))
    process.child.send_signal(signal.SIGSTOP)


def kill_after_a_part(job):
    with job.start(command="prepare") as process:
        freeze_after_a_part(job, process)


def test_a_killed_job_s_parts_serve_one_with_other_ranks(job, prepared):
    kill_after_a_part(job)
    assert "% was tokenised earlier" in job.call("prepare", ranks=3).stdout
    assert_identical(dataset_of(job), prepared[1])


def test_a_damaged_part_is_never_used(job, prepared):
    kill_after_a_part(job)
    part = parts_of(job)[0]
    with part.open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", 5000)
    assert f"{part.name}: was damaged" in job.call("prepare", status=FAILED).stderr
    job.call("prepare")
    assert_identical(dataset_of(job), prepared[1])


@pytest.mark.parametrize("first_ends_by", [signal.SIGCONT, signal.SIGKILL])
def test_a_second_job_waits_and_takes_over_if_the_first_dies(job, prepared, first_ends_by):
    with job.start(command="prepare") as first:
        freeze_after_a_part(job, first)
        with job.start(command="prepare", ranks=2) as second:
            second.wait_for_output(
                f"waiting for another job to tokenise it (process {first.child.pid}"
            )
            first.child.send_signal(first_ends_by)
            took_over = "tokenised earlier" in second.finish().stdout
        first.finish(FINISHED if first_ends_by == signal.SIGCONT else -signal.SIGKILL)
    assert took_over == (first_ends_by == signal.SIGKILL)
    assert_identical(dataset_of(job), prepared[1])


@pytest.mark.parametrize("command", ["prepare", None])
def test_preparation_obeys_a_stop_and_keeps_its_parts(job, prepared, command):
    stop = job.folder / "runs/job/stop"
    stop.parent.mkdir(parents=True)
    with job.start(command=command, env={"LLMTRAIN_EVENTS": "events"}) as process:
        process.wait_until(lambda: parts_of(job))
        if command:
            process.child.send_signal(signal.SIGUSR1)
        else:
            stop.touch()
        process.suspend_ranks(seconds=1.1)  # a phase is not interrupted in its first second
        run = process.finish(STOPPED)
    cause = "by a signal" if command else "in the preparation of data by the stop file"
    assert f"stopped {cause}" in run.stdout
    assert (job.folder / "events").read_text().endswith("out of time\n" if command else "halted\n")
    assert not stop.exists()
    assert "tokenised earlier" in job.call("prepare").stdout
    assert_identical(dataset_of(job), prepared[1])
