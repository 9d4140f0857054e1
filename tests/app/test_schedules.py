"""The learning-rate curves as a run applies them, and which one a restart takes."""

import re

import numpy as np
import pytest
from harness import STOPPED, assert_same_run, describe_model, tiny_job


@pytest.fixture
def job(tmp_path):
    return tiny_job(tmp_path, "pretrain")


def assert_rates(run, shares):
    np.testing.assert_allclose(run.log()["train/lr"], 0.002 * np.array(shares), rtol=1e-12)


@pytest.mark.parametrize(
    ("keys", "shares"),
    [
        ("decay=wsd", [1, 1, 1, 1, 0.55, 0.1]),
        ("decay=wsd cooldown_steps=3", [1, 1, 1, 0.7, 0.4, 0.1]),
        ("decay=constant warmup_fraction=0.3", [0.5, 1, 1, 1, 1, 1]),
        ("decay=annealing_constant warmup_fraction=0.25", [0, 2 / 3, 1, 1, 1, 1]),
        ("decay=annealing_linear decay_steps=4", [1, 0.75, 0.5, 0.25, 0.1, 0.1]),
        ("decay=annealing_plateau plateau_fraction=0.5", [1, 1, 1, 1, 2 / 3, 1 / 3]),
    ],
)
def test_a_curve_is_applied_and_its_effective_deck_continues_it(job, keys, shares):
    overrides = [f"schedule.{key}" for key in keys.split()]
    job.train(*overrides, "run.stop_at=1", status=STOPPED)
    assert_rates(job.train(deck="runs/job/deck.in"), shares)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("cooldown_steps=2", "does nothing"),
        ("decay=wsd decay_steps=4", "does nothing"),
        ("decay=annealing_constant decay_steps=4", "does nothing"),
        ("decay=annealing_cosine plateau_fraction=0.1", "does nothing"),
        ("decay=annealing_constant min_lr=0", "no minimum"),
        ("warmup_steps=1 warmup_fraction=0.1", "keep one"),
        ("decay=wsd warmup_steps=3 cooldown_steps=4", "does not fit"),
        ("decay=annealing_linear warmup_fraction=0.51", "stalls"),
        ("decay=annealing_linear warmup_steps=4", "stalls"),
        ("decay=annealing_plateau warmup_steps=3 plateau_fraction=0.5", "leaves none"),
    ],
)
def test_an_idle_key_or_an_impossible_curve_is_refused(job, keys, reason):
    overrides = [f"schedule.{key}" for key in keys.split()]
    job.refused(*overrides, command="check", naming=[overrides[-1].split("=")[0], reason])


def test_phases_must_fit_a_length_in_epochs(job):
    job.call("prepare")
    keys = ["schedule.epochs=2", "schedule.decay=wsd", "schedule.cooldown_steps=6"]
    job.refused(*keys, naming=["does not fit in 5 updates"])


def test_a_longer_run_branches_where_the_cool_down_starts(job):
    job.set({"schedule.decay": "wsd", "checkpoint.keep": 1})
    assert job.train(into="short").saved_steps() == [4, 6]
    job.set({"schedule.steps": 10, "validation.every": 0})
    run = job.train("run.from=short", "checkpoint.step=4", "run.allow_change=schedule.steps")
    assert "last applied 2.000e-03, next 2.000e-03, final 2.000e-04" in run.stdout
    assert run.saved_steps() == [8, 10]
    assert_same_run(run, job.train(into="long"))


def test_the_checkpoints_schedule_wins_on_request(job):
    job.set({"schedule.decay": "annealing_plateau", "schedule.plateau_fraction": 0.25})
    job.set({"schedule.warmup_fraction": 0.25})
    unbroken = job.train(into="unbroken")
    job.train("run.stop_at=1", status=STOPPED)
    other = ["schedule.lr=0.1", "schedule.plateau_fraction=0.5", "run.keep_schedule=T"]
    job.refused(*other, "run.allow_change=schedule.lr", naming=["run.keep_schedule", "keep one"])
    job.refused(*other, "run.seed=2", naming=["run.allow_change=run.seed\n"])
    run = job.train(*other, "run.stop_at=4", status=STOPPED)
    chosen = "over 6 updates, warm-up 1.5, lr 0.002, min_lr 0.0002, plateau until 3"
    assert f"checkpoint's schedule: 'annealing_plateau' {chosen}" in run.stdout
    assert "last applied" not in run.stdout
    assert_same_run(job.train(), unbroken)


def test_a_kept_annealing_curve_does_not_stretch_with_the_run(job):
    job.set({"schedule.decay": "annealing_linear", "schedule.steps": 4})
    job.train()
    job.set({"schedule.steps": 6, "run.keep_schedule": True})
    job.train("run.allow_change=schedule.steps", "run.stop_at=5", status=STOPPED)
    assert_rates(job.train(), [1, 0.75, 0.5, 0.25, 0.1, 0.1])


def test_an_extension_says_how_the_rate_changes(job):
    job.train()
    longer = ["schedule.steps=9", "run.allow_change=schedule.steps"]
    job.refused(*longer, "run.keep_schedule=T", naming=["over 6 updates", "kept for 9"])
    run = job.train(*longer)
    last, following, final = run.log()["train/lr"][[5, 6, 8]]
    assert "deck's schedule: 'cosine' over 9 updates" in run.stdout
    assert f"last applied {last:.3e}, next {following:.3e}, final {final:.3e}" in run.stdout


def planned_schedule(job, *overrides):
    deck = job.call("check", "--gpu-gib", 80, *overrides).stdout
    keys = re.findall(r"^  (lr|min_lr|warmup_\w+) = (.*)", deck, re.MULTILINE)
    return pytest.approx({key: float(value) for key, value in keys})


@pytest.mark.parametrize(("width", "lr"), [(128, 9.4e-4), (768, 6e-4), (4096, 3e-4)])
def test_from_random_weights_the_rate_follows_the_width(job, width, lr):
    model = describe_model(
        job.folder / "model", hidden_size=width, num_attention_heads=4, num_key_value_heads=4
    )
    job.set({"model.path": model, "model.init": "random", "schedule.lr": None})
    expected = {"lr": lr, "min_lr": lr / 10, "warmup_steps": 0, "warmup_fraction": 0.02}
    assert planned_schedule(job) == expected


def test_the_deck_and_pretrained_weights_keep_their_rates(job):
    given = planned_schedule(job, "model.init=random", "schedule.warmup_steps=0")
    assert given == {"lr": 0.002, "min_lr": 0.0002, "warmup_steps": 0}
    job.set({"schedule.lr": None})
    assert planned_schedule(job) == {"lr": 1e-4, "min_lr": 1e-5, "warmup_steps": 0}
