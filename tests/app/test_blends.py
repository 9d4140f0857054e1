"""Weighted blends, for training and for the held-out shares."""

import re

import numpy as np
import pytest
from harness import (
    MODELS,
    STOPPED,
    assert_same_losses,
    assert_same_run,
    random_ids,
    tiny_job,
    write_ids,
)

from reference import Model

ROW = 16
FEW, MANY = random_ids(3 * ROW + 1, seed=3), random_ids(40 * ROW + 1, seed=4)
BOTH = ["few.jsonl", "many.jsonl"]


@pytest.fixture
def job(tmp_path):
    job = tiny_job(tmp_path, "pretrain")
    write_ids(tmp_path / "few.jsonl", FEW)
    write_ids(tmp_path / "many.jsonl", MANY)
    job.set({"data.files": BOTH, "data.weights": [3, 1]})
    return job


def losses(ids):
    return Model.load(MODELS / "llama").token_losses(ids, ROW)


def test_weights_are_shares_of_rows_whose_passes_are_printed_and_logged(job):
    constant = np.full(2 * ROW + 1, 5)
    write_ids(job.folder / "many.jsonl", constant)
    run = job.train()
    expected = 0.75 * losses(FEW).mean() + 0.25 * losses(constant).mean()
    assert run.log()["train/loss"][0] == pytest.approx(expected, rel=1e-5)
    assert run.log()["train/passes_1"].tolist() == [1, 2, 3, 4, 5, 6]
    assert run.log()["train/passes_2"].tolist() == [0.5, 1, 1.5, 2, 2.5, 3]
    assert "source 1, few.jsonl: weight 3, 6 passes over 49 tokens" in run.stdout


def test_a_blend_is_the_same_after_a_restart_and_on_other_ranks(job):
    whole = job.train(into="whole")
    job.train("run.stop_at=2", status=STOPPED)
    job.refused("data.weights=1,1", naming=["data.weights", "allow_change"])
    assert_same_run(job.train(), whole)
    assert_same_losses(job.train(into="spread", ranks=3), whole)


def test_an_epoch_has_as_many_rows_as_the_sources(job):
    assert job.train("schedule.epochs=1").printed_steps()[-1] == np.ceil((3 + 40) / 4)


def test_only_the_sources_that_repeat_most_have_a_series(job):
    job.set({"data.files": ["few.jsonl"] * 40, "data.weights": list(range(40))})
    run = job.train("schedule.steps=1")
    logged = {name for name in run.log() if "passes" in name}
    assert logged == {f"train/passes_{number}" for number in range(9, 41)}
    assert len(re.findall(r"^  source \d+, ", run.stdout, re.MULTILINE)) == 39


def test_a_held_out_blend_ends_where_a_source_would_repeat(job):
    job.set({"data.valid_files": BOTH, "data.valid_weights": [1, 1], "schedule.steps": 0})
    job.set({"data.test_files": BOTH, "data.test_weights": [0, 1]})
    run = job.train()
    expected = (losses(FEW).mean() + losses(MANY[: len(FEW)]).mean()) / 2
    assert run.log()["valid/loss"] == pytest.approx([expected], rel=1e-5)
    table = re.search(r"held-out perplexity.*\n.* (\S+)\n", run.stdout)
    assert float(table[1]) == pytest.approx(np.exp(losses(MANY).mean()), rel=1e-5)


def test_training_weights_leave_the_held_out_shares_alone(job):
    job.set({"data.valid_files": None, "data.split": [3, 1]})
    joined = losses(np.concatenate([FEW[37:], MANY[481:]]))
    assert job.call("eval").figures()["loss"] == pytest.approx(joined.mean(), rel=1e-5)
    second = job.call("eval", "data.valid_weights=0,1").figures()["loss"]
    assert second == pytest.approx(losses(MANY[481:]).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("override", "cleared"),
    [
        ("data.valid_files=few.jsonl", {"valid_weights"}),
        ("data.test_files=few.jsonl", {"test_weights"}),
        ("data.mock=T", {"weights", "valid_weights", "test_weights"}),
    ],
)
def test_an_override_clears_the_keys_that_it_outdates(job, override, cleared):
    job.set({"data.valid_files": BOTH, "data.valid_weights": [1, 1], "data.mask_end_loss": True})
    job.set({"data.test_files": BOTH, "data.test_weights": [1, 1]})
    kept = re.findall(r"^  (\w*weights) = ", job.call("check", override).stdout, re.MULTILINE)
    assert set(kept) == {"weights", "valid_weights", "test_weights"} - cleared
