"""TensorBoard's own reader, which verifies each record's checksums."""

import numpy as np
from harness import STOPPED, tiny_job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def assert_holds_log(reader, log):
    reader.Reload()
    tags = {name for name in log if not name.endswith(("/step", "/unix_seconds"))}
    assert set(reader.Tags()["scalars"]) == tags
    for tag in tags:
        events = reader.Scalars(tag)
        assert [event.step for event in events] == list(log[f"{tag.split('/')[0]}/step"])
        np.testing.assert_array_equal([e.value for e in events], log[tag].astype(np.float32))
    assert [e.wall_time for e in reader.Scalars("train/lr")] == list(log["train/unix_seconds"])


def test_a_reader_sees_each_update_once_even_if_it_watched_the_lost_ones(tmp_path):
    job = tiny_job(tmp_path, "pretrain")
    job.set({"log.tensorboard": True, "log.tensors_every": 64, "schedule.steps": 140})
    job.set({"checkpoint.every": 50, "validation.every": 30})
    run = job.train("run.stop_at=100", status=STOPPED)
    live = EventAccumulator(str(run.path / "tensorboard"))
    assert_holds_log(live, run.log())

    run.checkpoint(100).write_bytes(b"lost")
    log = job.train().log()
    assert_holds_log(live, log)
    assert_holds_log(EventAccumulator(str(run.path / "tensorboard")), log)
