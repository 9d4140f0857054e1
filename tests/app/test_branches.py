"""run.from: a new folder that continues another run."""

import shutil

import h5py
import pytest
from harness import STOPPED, assert_same_losses, assert_same_run, snapshot, tiny_job

AT_TWO = "trunk/checkpoints/step-000002.h5"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    job = tiny_job(tmp_path_factory.mktemp("template"), "maskllm")
    return job, job.train("checkpoint.keep_every=2", into="trunk")


@pytest.fixture
def job(template, job):
    """A job beside a finished run, trunk, with checkpoints 2, 4 and 6."""
    shutil.copytree(template[0].folder, job.folder, dirs_exist_ok=True)
    return job


def closing_table(run):
    return run.stdout[run.stdout.index("held-out perplexity") : run.stdout.index("exported to")]


def test_an_unchanged_branch_equals_the_unbroken_run(each_job):
    each_job.set({"model.dropout": 0.1, "schedule.warmup_steps": 3, "validation.every": 2})
    trunk = each_job.train("checkpoint.keep_every=2", into="trunk")
    before = snapshot(trunk.path)
    run = each_job.train("run.from=trunk", "checkpoint.step=2")
    assert run.printed_steps() == [3, 4, 5, 6]
    assert_same_run(run, trunk)
    assert snapshot(trunk.path) == before


@pytest.mark.parametrize(
    "source", [["run.from=trunk", "checkpoint.step=2"], [f"run.from={AT_TWO}"]]
)
def test_a_branch_outlives_the_other_run(template, job, source):
    job.train(*source, "run.stop_at=3", status=STOPPED)
    shutil.rmtree(job.folder / "trunk")
    run = job.train(*source)
    assert run.printed_steps() == [4, 5, 6]
    assert_same_run(run, template[1])
    assert "prior" in closing_table(run)
    assert closing_table(run) == closing_table(template[1])
    assert "the run is finished" in job.train(*source).stdout
    assert "after update 6" in job.call("eval", *source).stdout
    assert "after update 3" in job.call("eval", source[0], "checkpoint.step=3").stdout


def test_a_lone_file_of_any_name_continues_on_other_ranks(template, job):
    (job.folder / AT_TWO).rename(job.folder / "best.h5")
    assert_same_losses(job.train("run.from=best.h5", ranks=2), template[1])


def test_a_finished_run_branches_at_its_end_and_is_extended(job):
    assert not job.train("run.from=trunk", "checkpoint.keep=1").printed_steps()
    run = job.train("schedule.steps=8", "run.allow_change=schedule.steps", "checkpoint.keep=1")
    assert run.saved_steps() == [6, 8]


def test_a_live_run_can_be_branched(job):
    job.set({"schedule.steps": 10**6, "checkpoint.every": 20, "checkpoint.keep": 1})
    with job.start(into="live") as live:
        live.wait_for_output("saved ")
        run = job.train("run.from=live", "run.max_hours=1e-9", status=STOPPED)
        (job.folder / "live/stop").touch()
        losses = live.finish(STOPPED).log()["train/loss"]
    shared = min(len(losses), len(run.log()["train/loss"]))
    assert shared >= 20
    assert list(run.log()["train/loss"][:shared]) == list(losses[:shared])


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("run.from=nowhere", "No such file"),
        ("run.from=datasets", "not a run"),
        ("run.from=train.jsonl", "intact checkpoint"),
        ("run.from=trunk/log.h5", "llmtrain log"),
        ("run.from=trunk checkpoint.step=3", "only 6, 4, 2"),
        (f"run.from={AT_TWO} checkpoint.step=4", "file of update 2"),
        ("run.from=./trunk/ run.dir=trunk", "own folder"),
        (f"run.from={AT_TWO} run.dir=trunk", "own folder"),
        (f"run.from={AT_TWO} run.dir=trunk/branch", "inside the run"),
        ("run.from=trunk run.recipe=pretrain", "run.recipe is now 'pretrain'"),
        ("run.from=trunk schedule.lr=1", "run.allow_change=schedule.lr\n"),
        ("run.from=trunk data.files=valid.jsonl", "content of data.files"),
        ("run.from=trunk schedule.steps=4 run.allow_change=schedule.steps", "already taken 6"),
        ("run.from=trunk run.benchmark=T", "reads no checkpoint"),
    ],
)
def test_a_bad_source_is_refused_before_a_folder_is_made(job, words, reason):
    job.refused(*words.split(), naming=[reason])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_damaged_source_is_refused(job, ranks):
    newest = job.folder / "trunk/checkpoints/step-000006.h5"
    with h5py.File(newest, "r+") as file:
        file["value/blocks.0.qkv.weight.gates"][0, 0, 0] += 1
    job.refused("run.from=trunk", ranks=ranks, naming=["step-000006.h5", "checksum"])
    newest.unlink()
    job.refused("run.from=trunk", ranks=ranks, naming=["missing", "checkpoint.step"])
