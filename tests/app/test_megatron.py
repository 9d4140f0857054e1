"""Megatron's .bin and .idx files as sources."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest
from harness import (
    REFUSED,
    STOPPED,
    VOCABULARY,
    assert_one_message,
    assert_same_run,
    random_ids,
    tiny_job,
)

IDS = random_ids(10 * 16 + 1, seed=1)  # as in train.jsonl


def write_pair(prefix, lengths, ids=()):
    """The tokens after `ids` are zeros that take no room on disk."""
    lengths = np.asarray(lengths, "<i4")
    ends = 2 * lengths.cumsum(dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(lengths) + 1)
    arrays = lengths, np.append(0, ends[:-1]), np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    with Path(f"{prefix}.bin").open("wb") as file:
        file.write(np.asarray(ids, "<u2").tobytes())
        file.truncate(ends[-1])


@pytest.fixture
def job(tmp_path):
    job = tiny_job(tmp_path, "pretrain")
    write_pair(tmp_path / "corpus", [60, 1, 100], IDS)
    job.set({"data.files": "corpus"})
    return job


def test_a_pair_trains_like_its_ids_and_may_move_but_not_change(job):
    expected = job.train("data.files=train.jsonl", into="records")
    job.train("run.stop_at=2", status=STOPPED)
    write_pair(job.folder / "moved", [60, 1, 100], IDS)
    write_pair(job.folder / "corpus", [60, 1, 100], IDS[::-1])
    job.refused(naming=["the content of data.files"])
    assert_same_run(job.train("data.files=moved.*"), expected)


@pytest.mark.parametrize("command", [None, "check", "prepare"])
def test_a_damaged_index_is_named(job, command):
    index = job.folder / "corpus.idx"
    index.write_bytes(index.read_bytes()[:-8])
    job.refused(naming=["corpus.idx: is damaged"], command=command)


def test_prepare_checks_every_id_of_a_large_source(job):
    write_pair(job.folder / "corpus", [40_000_000], np.append(np.zeros(99_999), VOCABULARY))
    run = job.call("prepare", status=REFUSED, ranks=2)
    assert_one_message(run, f"corpus.bin: token 99,999 has the id {VOCABULARY}")


def test_a_trillion_tokens_train_at_once(job):
    write_pair(job.folder / "corpus", np.full(100_000, 10**7))
    run = job.train()
    (job.folder / "corpus.bin").unlink()
    assert re.search("corpus: 1,000,000,000,000 tokens, 100,000 documents, .*sample", run.stdout)
    assert run.printed_steps() == [1, 2, 3, 4, 5, 6]
