"""A job under way: requests to save or stop, a second job, and readers of its folder."""

import os
import signal
import subprocess
import time

import h5py
import pytest
from harness import (
    REFUSED,
    STOPPED,
    assert_one_message,
    assert_same_run,
    describe_model,
    on_rank,
    random_ids,
    read_arrays,
    read_attributes,
    write_ids,
)


@pytest.fixture
def endless(job):
    job.set({"schedule.steps": 10**9, "validation.every": 0})
    return job


def assert_stopped_cleanly(run, reason):
    assert run.saved_steps()[-1] == run.printed_steps()[-1] == run.log()["train/step"][-1]
    assert run.stdout.splitlines()[-1].startswith(f"stopped after update {run.saved_steps()[-1]} ")
    assert reason in run.stdout.splitlines()[-1]
    assert not run.export.exists()


@pytest.mark.parametrize(
    ("name", "ranks"), [("SIGUSR1", 1), ("SIGTERM", 1), ("SIGINT", 1), ("SIGUSR1", 2)]
)
def test_a_signal_saves_and_stops(endless, name, ranks):
    with endless.start(ranks=ranks) as process:
        process.wait_for_output("step 2 ")
        process.child.send_signal(signal.Signals[name])
        run = process.finish(STOPPED)
    assert_stopped_cleanly(run, "a signal")
    stop = f"run.stop_at={run.saved_steps()[-1]}"
    assert_same_run(run, endless.train(stop, into="planned", ranks=ranks, status=STOPPED))


def test_a_signal_to_one_rank_stops_them_all(endless):
    with endless.start(ranks=3, launcher=on_rank(2, "echo $$ >rank-2")) as process:
        process.wait_for_output("step 2 ")
        os.kill(int((endless.folder / "rank-2").read_text()), signal.SIGTERM)
        assert_stopped_cleanly(process.finish(STOPPED), "a signal")


@pytest.mark.parametrize("ranks", [1, 2])
def test_files_ask_for_a_checkpoint_and_for_a_stop(endless, ranks):
    with endless.start(ranks=ranks) as process:
        process.wait_for_output("step 2 ")
        save, stop = process.run_folder / "do_ckpt", process.run_folder / "stop"
        save.touch()
        process.wait_until(lambda: not save.exists())
        (asked_for,) = process.run_folder.glob("checkpoints/*.h5")
        process.wait_for_output(f"step {read_attributes(asked_for)['step'] + 1} ")
        stop.touch()
        run = process.finish(STOPPED)
    assert_stopped_cleanly(run, "the stop file")
    assert len(run.saved_steps()) == 2
    assert not stop.exists()


def test_a_stop_file_that_waits_for_a_queued_job_is_obeyed_once(job):
    (job.train("run.stop_at=2", status=STOPPED).path / "stop").touch()
    assert not job.train(status=STOPPED).printed_steps()
    assert job.train().printed_steps() == [3, 4, 5, 6]


def test_a_time_limit_ends_a_launch_with_a_checkpoint(endless):
    endless.set({"run.max_hours": 0.5 / 3600})
    first = endless.train(status=STOPPED)
    assert "by run.max_hours" in first.stdout
    saved = first.saved_steps()[-1]
    second = endless.train("run.max_hours=1", f"run.stop_at={saved + 1}", status=STOPPED)
    assert second.printed_steps() == [saved + 1]


def test_slurm_s_end_time_ends_a_launch_with_a_checkpoint(endless):
    environment = {"SLURM_JOB_END_TIME": int(time.time()) + 3, "LLMTRAIN_EVENTS": "events"}
    run = endless.train(env=environment, status=STOPPED)
    assert f"after update {run.saved_steps()[-1]} of 1000000000 by Slurm's time limit" in run.stdout
    assert (endless.folder / "events").read_text().endswith("out of time\nprogress\n")


def test_a_second_ctrl_c_quits_at_once(endless):
    note = endless.train("run.stop_at=1", status=STOPPED).path / "newest-checkpoint"
    note.unlink()
    os.mkfifo(note)  # which the job waits for, unable to stop
    with endless.start() as process, note.open("w"):
        process.child.send_signal(signal.SIGINT)
        process.wait_until(lambda: "a second Ctrl-C" in process.errors())
        process.child.send_signal(signal.SIGINT)
        process.finish(-signal.SIGINT)


def stop_in_the_phase_after(line, job, **options):
    with job.start(**options) as process:
        process.wait_for_output(line)
        time.sleep(0.1)
        (process.run_folder / "stop").touch()
        process.suspend_ranks(seconds=1.1)  # a phase is not interrupted in its first second
        run = process.finish(STOPPED)
    assert not (run.path / "stop").exists()
    return run


@pytest.mark.parametrize(("step", "ranks"), [(2, 2), (3, 1)])
def test_validation_obeys_a_stop_and_the_next_launch_makes_up_for_it(job, step, ranks):
    write_ids(job.folder / "valid.jsonl", random_ids(400_000))
    job.set({"run.recipe": "pretrain", "schedule.steps": 3, "validation.batches": 10**6})
    job.set({"validation.every": step})
    run = stop_in_the_phase_after(f"step {step} ", job, ranks=ranks)
    assert_stopped_cleanly(run, "the stop file")
    assert not run.log()["valid/step"].size
    assert_same_run(job.train(ranks=ranks), job.train(into="whole", ranks=ranks))


def test_a_prior_obeys_a_stop(job):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 64}
    job.set({"model.path": describe_model(job.folder / "deep", **sizes), "model.init": "random"})
    job.set({"maskllm.prior": "sparsegpt", "schedule.steps": 0, "schedule.lr": None})
    with job.start() as process:
        process.wait_for_output("0 updates")
        process.child.send_signal(signal.SIGTERM)
        run = process.finish(STOPPED)
    assert "stopped in the initialisation of the trained state by a signal" in run.stdout
    assert not run.saved_steps()


def test_a_job_whose_lock_was_bypassed_leaves_the_run_to_the_other(endless):
    with endless.start("run.log_every=100") as first:
        first.wait_for_output("step 100 ")
        lock = first.run_folder / "llmtrain.lock"
        lock.unlink()
        lock.touch()
        with endless.start() as second:
            second.wait_for_output("step 2 ")
            first.child.send_signal(signal.SIGUSR1)
            assert_one_message(first.finish(REFUSED), f"over (process {second.child.pid} on")
            second.child.send_signal(signal.SIGUSR1)
            run = second.finish(STOPPED)
    assert run.saved_steps() == run.printed_steps()[-1:]


def test_a_requeued_job_waits_for_the_lock_of_its_dead_launch(endless):
    with endless.start(env={"SLURM_JOB_ID": 7}) as first:
        first.wait_for_output("step 2 ")
        with endless.start(env={"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}) as second:
            second.wait_for_output("memory per rank")
            time.sleep(1.5)  # any other job would have given up
            first.child.kill()
            second.wait_for_output("step 2 ")


def test_a_second_job_is_refused_and_a_dead_one_blocks_nothing(endless):
    with endless.start("checkpoint.every=50") as first:
        first.wait_for_output("saved ")
        for command, ranks in [(None, 1), (None, 2), ("export", 1)]:
            second = endless.call(command, ranks=ranks, status=REFUSED)
            assert_one_message(second, f"process {first.child.pid} on", "wait for it")
        first.child.kill()
        saved = first.finish(-signal.SIGKILL).saved_steps()[-1]
    assert endless.train(f"run.stop_at={saved + 1}", status=STOPPED).printed_steps() == [saved + 1]


def test_of_two_jobs_started_together_one_runs(endless):
    with endless.start() as one, endless.start() as other:
        one.wait_until(lambda: one.child.poll() or other.child.poll())
        loser, winner = (one, other) if one.child.poll() else (other, one)
        assert_one_message(loser.finish(REFUSED), "another job")
        winner.wait_for_output("step 2 ")


def test_eval_and_h5py_read_a_run_while_it_is_written(endless):
    with endless.start("checkpoint.every=1", "checkpoint.keep=1") as process:
        process.wait_for_output("saved ")
        assert "checkpoints/step-" in endless.call("eval").stdout
        lengths = set()

        def has_seen_many_logs():
            log = read_arrays(process.run_folder / "log.h5")
            (length,) = {len(values) for name, values in log.items() if name.startswith("train/")}
            assert list(log["train/step"]) == list(range(1, length + 1))
            lengths.add(length)
            return len(lengths) == 20

        process.wait_until(has_seen_many_logs)


def test_a_reader_that_holds_the_log_disturbs_nothing(job):
    folder = job.train("run.stop_at=2", status=STOPPED).path
    with h5py.File(folder / "log.h5", locking=True) as held:
        job.train("checkpoint.every=1")
        assert list(held["train/step"]) == [1, 2]
    assert list(read_arrays(folder / "log.h5")["train/step"]) == [1, 2, 3, 4, 5, 6]


def test_a_closed_pipe_does_not_end_the_job(job):
    with job.start(stdout=subprocess.PIPE) as process:
        process.child.stdout.close()
        assert process.finish().export.is_dir()
