"""log.jsonl and tensorboard/ hold what log.h5 holds."""

import json
import struct

import numpy as np
from harness import STOPPED, assert_identical, random_ids, write_ids


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def read_lines(run):
    lines = (run.path / "log.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse_constant) for line in lines]


def assert_lines_equal_log(run):
    lines = read_lines(run)
    for name, values in run.log().items():
        group, key = name.split("/", 1)
        column = [line.get(key) for line in lines if line["group"] == group]
        np.testing.assert_array_equal(np.array(column, float), values, name)


def count_records(run):
    content = b"".join(file.read_bytes() for file in (run.path / "tensorboard").iterdir())
    count = at = 0
    while at < len(content):
        at += 16 + struct.unpack_from("<Q", content, at)[0]
        count += 1
    assert at == len(content)
    return count


def test_each_update_appears_once_though_some_were_lost_and_done_again(each_job):
    each_job.set({"log.json_lines": True, "log.tensorboard": True, "log.tensors_every": 4})
    each_job.set({"checkpoint.every": 2, "validation.every": 3})
    run = each_job.train("run.stop_at=4", ranks=2, status=STOPPED)
    run.checkpoint(4).write_bytes(b"lost")
    with (run.path / "log.jsonl").open("a") as file:
        file.write('{"group": "train", "step": 5, "lo')
    run = each_job.train()
    assert_lines_equal_log(run)
    order = " ".join(f"{line['group']}{line['step']}" for line in read_lines(run))
    assert order == "train1 train2 restarts2 train3 valid3 train4 tensors4 train5 train6 valid6"
    assert count_records(run) == 2 + len(order.split())


def test_copies_that_begin_late_hold_the_whole_run(job):
    run = job.train("run.stop_at=3", status=STOPPED)
    assert not {"log.jsonl", "tensorboard"} & {path.name for path in run.path.iterdir()}
    assert_lines_equal_log(job.train("log.json_lines=T"))


def test_a_full_validation_replaces_the_periodic_one_of_its_update(job):
    job.set({"log.json_lines": True, "validation.every": 4, "validation.batches": 1})
    job.train("run.stop_at=4", status=STOPPED)
    assert_lines_equal_log(job.train("schedule.steps=4", "run.allow_change=schedule.steps"))


def test_a_missing_value_is_null(job):
    write_ids(job.folder / "train.jsonl", random_ids(161), scored=np.arange(161) < 17)
    run = job.train("log.json_lines=T", "schedule.global_batch=2", "maskllm.prior=magnitude")
    assert None in [line["loss"] for line in read_lines(run)]


def test_a_copy_that_cannot_be_written_does_not_end_the_run(job):
    (job.train("run.stop_at=3", status=STOPPED).path / "tensorboard").write_text("in the way")
    run = job.train("log.tensorboard=T")
    assert run.stdout.count("warning: ") == 1
    assert_identical(run.state(), job.train(into="whole").state())
