"""A run that is stopped and continued is the run that was never stopped."""

import re
import shutil

import numpy as np
import pytest
from harness import (
    MODEL_RECIPES,
    MODELS,
    RECIPES,
    STOPPED,
    assert_agree,
    assert_identical,
    assert_same_losses,
    assert_same_run,
    random_ids,
    read_attributes,
    read_tensors,
    tiny_job,
    write_ids,
)

from reference import Model

NORM = re.compile(r"norm|^ln\.")


def noisy_job(folder, recipe):
    """Uses every random stream, a warm-up and a decay."""
    job = tiny_job(folder, recipe, "gpt2")
    job.set({"model.dropout": 0.1, "schedule.warmup_steps": 2, "validation.every": 2})
    job.set({"schedule.steps": 8, "schedule.global_batch": 5})
    job.set_for("maskllm", {"maskllm.draws": 2})
    job.set_for("lora", {"lora.dropout": 0.1})
    return job


@pytest.mark.parametrize(
    ("ranks", "precision", "stops"),
    [(1, "fp32", [0, 1, 2, 3, 7]), (3, "fp32", [3]), (1, "bf16", [3])],
    ids=["alone", "three ranks", "bf16"],
)
def test_a_restart_is_identical_on_the_same_layout(tmp_path, recipe, ranks, precision, stops):
    job = noisy_job(tmp_path, recipe)
    job.set({"run.precision": precision})
    for stop in stops:
        run = job.train(f"run.stop_at={stop}", ranks=ranks, status=STOPPED)
        assert run.saved_steps()[-1] == stop
        assert not run.export.exists()
    run = job.train(f"run.stop_at={stops[-1]}", ranks=ranks)
    assert run.printed_steps() == list(range(stops[-1] + 1, 9))
    assert_same_run(run, job.train(into="unbroken", ranks=ranks))


def test_each_pass_visits_every_row_once_whatever_the_restarts(tmp_path):
    job = tiny_job(tmp_path, "pretrain")
    ids = random_ids(10 * 16 + 1, seed=5)
    write_ids(tmp_path / "train.jsonl", ids)
    # The weights stay as they are, so the loss of an update tells which row it took.
    job.set({"schedule.lr": 1e-20, "schedule.global_batch": 1, "schedule.steps": 30})
    row_losses = Model.load(MODELS / "llama").token_losses(ids, 16).reshape(10, 16).mean(axis=1)

    def rows_taken(run):
        updates, rows = np.nonzero(abs(run.log()["train/loss"][:, None] - row_losses) < 1e-5)
        assert list(updates) == list(range(30))
        return rows.reshape(3, 10).tolist()

    for stop in (4, 10, 13):
        job.train(f"run.stop_at={stop}", status=STOPPED)
    passes = rows_taken(job.train(ranks=2))
    assert passes == rows_taken(job.train(into="unbroken"))
    assert all(sorted(rows) == list(range(10)) for rows in passes)
    assert len({tuple(rows) for rows in [*passes, range(10)]}) == 4


@pytest.fixture(scope="module", params=RECIPES)
def saved_on_four_ranks(request, tmp_path_factory):
    job = noisy_job(tmp_path_factory.mktemp("four-ranks"), request.param)
    job.set({"schedule.steps": 12, "checkpoint.keep": 9})
    # The gradient of a key's bias is pure rounding, which a tiny eps would turn into full steps.
    job.set({"optimizer.eps": 1e-4})
    return job, job.train("checkpoint.every=2", into="unbroken", ranks=4)


def rewound(run, folder, step):
    """A run that holds only one checkpoint of another."""
    (folder / "checkpoints").mkdir(parents=True)
    shutil.copy(run.checkpoint(step), folder / "checkpoints")
    return folder.name


@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
def test_a_checkpoint_continues_on_any_rank_count(saved_on_four_ranks, ranks):
    job, unbroken = saved_on_four_ranks
    run = job.train(ranks=ranks, into=rewound(unbroken, job.folder / f"on-{ranks}", 2))
    assert run.printed_steps() == list(range(3, 13))
    assert_same_losses(run, unbroken)
    assert_agree(run.state(), unbroken.state())
    assert read_attributes(run.path / "log.h5")["ranks"] == ranks


@pytest.mark.parametrize("ranks", [1, 3])
def test_an_export_is_identical_on_any_rank_count(saved_on_four_ranks, ranks):
    job, unbroken = saved_on_four_ranks
    into = rewound(unbroken, job.folder / f"export-on-{ranks}", 12)
    run = job.call("export", ranks=ranks, into=into)
    assert_identical(read_tensors(run.export), read_tensors(unbroken.export))


def test_state_passes_unchanged_through_another_rank_count(each_job):
    # Of the two rows, one has no target; its update saves again what was loaded.
    write_ids(each_job.folder / "train.jsonl", random_ids(36), np.arange(36) <= 16)
    each_job.set_for("speculator", {"speculator.stage1_steps": 6})
    each_job.set({"schedule.global_batch": 1})
    losses = each_job.train(into="rehearsal").log()["train/loss"]
    idle = 1 + np.flatnonzero(np.isnan(losses))[1]
    saved = each_job.train(f"run.stop_at={idle - 1}", ranks=4, status=STOPPED).state()
    again = each_job.train(f"run.stop_at={idle}", ranks=3, status=STOPPED).state(idle)
    assert all(values.any() for values in saved.values())
    assert_identical(again, saved)


def test_the_first_state_does_not_depend_on_the_ranks(each_job):
    each_job.set({"model.init": "random", "run.stop_at": 0})
    alone, *others = (
        each_job.train(ranks=ranks, into=f"on-{ranks}", status=STOPPED) for ranks in (1, 2, 4)
    )
    for run in others:
        assert_identical(run.state(), alone.state())


def test_no_two_rows_or_layers_start_with_the_same_numbers(each_job, recipe):
    each_job.set_for("maskllm", {"maskllm.prior": "none"})
    run = each_job.train("model.init=random", "run.stop_at=0", ranks=2, status=STOPPED)
    drawn = [values for name, values in run.arrays("value").items() if not NORM.search(name)]
    starts = [row.ravel()[:4].tobytes() for values in drawn for row in values if row.any()]
    assert len(set(starts)) == len(starts)
    if recipe == "lora":
        return  # test_lora.py has the distributions of its factors
    deviation = {"maskllm": 0.01, "speculator": 20**-0.5}.get(recipe, 0.02)
    assert [values.std() for values in drawn] == pytest.approx([deviation] * len(drawn), rel=0.15)


@pytest.mark.parametrize("recipe", MODEL_RECIPES)
def test_noise_is_new_at_every_update_and_for_every_row(each_job, recipe):
    # Identical rows and frozen state: only dropout, or the masks' noise, can move the loss.
    write_ids(each_job.folder / "train.jsonl", random_ids(17))
    each_job.set({"schedule.lr": 1e-20, "schedule.global_batch": 1})
    if recipe == "maskllm":
        each_job.set({"maskllm.noise": 1, "maskllm.scale_end": 100, "maskllm.temperature_end": 4})
    else:
        each_job.set({"model.dropout": 0.2})
    one_row = each_job.train().log()["train/loss"]
    two_draws = ["maskllm.draws=2"] if recipe == "maskllm" else []
    two_rows = each_job.train("schedule.global_batch=2", *two_draws, into="two").log()["train/loss"]
    assert len(set(one_row.round(5))) == len(one_row)
    assert not np.allclose(one_row, two_rows, rtol=1e-4)
