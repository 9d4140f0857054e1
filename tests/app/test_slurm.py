"""The binary under a private Slurm cluster on this machine."""

import os
import re
import signal

import pytest
from harness import (
    BINARY,
    FINISHED,
    REFUSED,
    ROOT,
    Run,
    assert_agree,
    assert_same_losses,
    assert_same_run,
    on_rank,
    tiny_job,
)

from slurm import needs_slurm, start_cluster

pytestmark = needs_slurm


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(16) as started:
        yield started


def srun(cluster, nodes, *options):
    return {"launcher": ["srun", f"--nodes={nodes}", *options], "env": cluster.env}


def submit(cluster, job, script, *options):
    return cluster.submit(job.folder, *options, ROOT / "jobs" / script, "job.in", LLMTRAIN=BINARY)


def result_of(job):
    return Run(FINISHED, "", "", job.folder / "runs/job")


def test_sixteen_nodes_give_the_losses_of_one_rank(cluster, job):
    job.set({"schedule.global_batch": 20, "schedule.steps": 3, "model.dropout": 0.1})
    alone, spread = job.train(into="alone"), job.train(**srun(cluster, 16))
    assert "ranks: 16" in spread.stdout
    assert spread.printed_steps() == [1, 2, 3]
    assert_same_losses(spread, alone)
    assert_agree(spread.state(), alone.state())


def test_a_warned_job_requeues_itself_and_ends_as_an_unbroken_run(cluster, job):
    job.set({"schedule.steps": 300})
    batch = submit(cluster, job, "maskllm.sbatch", "--nodes=2")
    batch.wait_for_output("step 2 ")
    cluster.call("scancel", "--signal=USR1", batch.number)  # as --signal does
    assert batch.finish() == ("COMPLETED", 1), batch.output
    assert "by a signal (SIGUSR1)" in batch.output
    assert batch.output.count("step 2 ") == batch.output.count("restarting after update") == 1
    assert not list(job.folder.glob("*.events"))
    assert_same_run(result_of(job), job.train(into="whole", **srun(cluster, 2)))


def test_a_job_that_loses_a_node_goes_on_with_fifteen(cluster, tmp_path):
    job = tiny_job(tmp_path, "pretrain")
    job.set({"schedule.global_batch": 20, "schedule.steps": 12, "checkpoint.every": 1})
    batch = submit(cluster, job, "pretrain.sbatch", "--nodes=15-16")
    batch.wait_for_output("saved ")
    cluster.call("scontrol", "update", "NodeName=n7", "State=DOWN", "Reason=test")
    outcome = batch.finish()
    cluster.call("scontrol", "update", "NodeName=n7", "State=RESUME")
    assert outcome == ("COMPLETED", 1), batch.output
    first, second = batch.output.split("ranks: 15;")
    assert "ranks: 16;" in first
    assert "restarting after update" in second
    assert_same_losses(result_of(job), job.train(into="alone"))


def test_a_job_of_its_own_prepares_the_data(cluster, job):
    batch = submit(cluster, job, "prepare.sbatch", "--nodes=2")
    assert batch.finish() == ("COMPLETED", 0), batch.output
    assert "ready in datasets" in batch.output
    assert not (job.folder / "runs").exists()


def test_a_dead_rank_ends_the_job_though_srun_would_wait(cluster, job):
    job.set({"schedule.steps": 10**9, "parallel.timeout_minutes": 0.05})
    options = srun(cluster, 4, "--kill-on-bad-exit=0", *on_rank(2, "echo $$ >victim"))
    with job.start(**options) as process:
        process.wait_for_output("step 2 ")
        os.kill(int((job.folder / "victim").read_text()), signal.SIGKILL)
        run = process.finish(None)
    assert run.status != FINISHED
    assert re.search(r"stalled in update \d+ .*: rank 2 on \S+ is dead", run.stderr), run.stderr


def test_idle_gpus_and_cores_are_pointed_out(cluster, job):
    confined = srun(cluster, 1, "env", "SLURM_GPUS_ON_NODE=4", "taskset", "--cpu-list")
    confined["launcher"].append(min(os.sched_getaffinity(0)))
    output = job.train(**confined).stdout
    assert "nodes: 1; on each, ranks: 1, GPUs: 0, threads: 1\n" in output
    assert "note: 4 of 4 GPUs stay idle; run.device is 'cpu'\n" in output
    cores = os.cpu_count()
    assert f"{cores - 1} of {cores} cores stay idle; use srun --ntasks-per-node=1" in output


def test_tasks_that_mpi_cannot_connect_are_refused(cluster, job):
    run = job.train(**srun(cluster, 2, "--mpi=none"), status=REFUSED)
    assert run.stderr.count("--mpi=pmix") == 1
    assert {file.name for file in job.folder.iterdir()} == {"job.in", "train.jsonl", "valid.jsonl"}


def test_a_single_task_needs_no_process_manager(cluster, job):
    assert job.train(**srun(cluster, 1, "--mpi=none")).export.is_dir()
