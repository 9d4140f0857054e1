"""What a restart may change, what it may not, and how a finished run is treated."""

import json
import os
import shutil

import pytest
from harness import (
    REFUSED,
    STOPPED,
    TOKENIZERS,
    assert_same_losses,
    assert_same_run,
    copy_model,
    describe_model,
    random_ids,
    read_arrays,
    read_tensors,
    snapshot,
    tiny_job,
    write_ids,
)
from safetensors.numpy import save_file

from test_large_numbers import set_counters


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    job = tiny_job(tmp_path_factory.mktemp("template"), "maskllm")
    copy_model("gpt2", job.folder / "model")
    job.set({"model.path": "model"})
    job.train("run.stop_at=3", status=STOPPED)
    return job, job.train(into=tmp_path_factory.mktemp("whole"))


@pytest.fixture
def halfway(template, job):
    """A job with a model of its own, stopped after three of its six updates."""
    shutil.copytree(template[0].folder, job.folder, dirs_exist_ok=True)
    job.set(template[0].settings)
    return job


@pytest.mark.parametrize(
    ("key", "value", "both_values"),
    [
        ("schedule.steps", 8, "is now 8, but was 6"),
        ("schedule.decay", "linear", "is now 'linear', but was 'cosine'"),
        ("schedule.global_batch", 2, "is now 2, but was 4"),
        ("run.seed", 5, "is now 5, but was 1234"),
        ("data.seq_len", 8, "is now 8, but was 16"),
        ("maskllm.temperature_end", 1, "is now 1, but was 0.05"),
    ],
)
def test_a_changed_key_is_refused_until_it_is_allowed(halfway, key, value, both_values):
    halfway.set({key: value})
    halfway.refused(naming=[halfway.place(key), both_values, f"run.allow_change={key}"])
    run = halfway.train(f"run.allow_change={key}")
    assert f"allowed change: {key} {both_values}" in run.stdout
    assert run.printed_steps()[0] == 4


def test_a_default_follows_an_allowed_change(halfway):
    halfway.set({"schedule.lr": 0.004})
    assert "min_lr" not in halfway.refused(naming=["run.allow_change=schedule.lr"]).stderr
    run = halfway.train("run.allow_change=schedule.lr")
    assert "min_lr is now 0.0004, but was 0.0002, since its default follows" in run.stdout
    assert run.log()["train/lr"][3] == pytest.approx(0.0022)


def test_defaults_follow_one_another(halfway):
    run = halfway.train("maskllm.prior=none", "run.allow_change=maskllm.prior")
    for key in ("graded", "calibration_order", "noise", "hard"):
        assert f"allowed change: maskllm.{key} is now" in run.stdout


def test_a_key_that_either_launch_gave_does_not_follow(halfway):
    changes = ["schedule.lr=0.004", "run.allow_change=schedule.lr"]
    halfway.refused(*changes, "schedule.min_lr=0.0004", naming=["schedule.lr,schedule.min_lr"])
    halfway.train("schedule.min_lr=0.0002", "run.stop_at=4", status=STOPPED)
    halfway.refused(*changes, naming=["schedule.lr,schedule.min_lr"])


def test_a_default_that_no_change_explains_is_refused(halfway):
    """As if another release had derived it differently."""
    checkpoint = halfway.folder / "runs/job/checkpoints/step-000003.h5"
    settings = json.loads(read_arrays(checkpoint)["header"].tobytes())["settings"]
    set_counters(checkpoint, step=3, settings=settings | {"optimizer.eps": "0.5"})
    changes = ["schedule.lr=0.004", "run.allow_change=schedule.lr"]
    halfway.refused(*changes, naming=["optimizer.eps is now", "but was 0.5"])


def test_allowing_one_change_allows_no_other(halfway):
    changes = ["run.allow_change=run.seed", "run.seed=5", "optimizer.clip=2"]
    halfway.refused(*changes, ranks=2, naming=["run.allow_change=run.seed,optimizer.clip"])


@pytest.mark.parametrize("command", [None, "eval", "export"])
def test_a_run_keeps_its_recipe(halfway, command):
    halfway.refused("run.recipe=pretrain", command=command, naming=["run.recipe", "new run.dir"])


def test_an_allowed_change_cannot_reshape_the_state(halfway):
    run = halfway.train("maskllm.n=1", "run.allow_change=maskllm.n", status=REFUSED)
    assert "another model or pattern" in run.stderr
    assert run.saved_steps() == [3]


def test_a_run_cannot_end_before_its_checkpoint(halfway):
    changes = ["schedule.steps=2", "run.allow_change=schedule.steps"]
    halfway.refused(*changes, naming=["already taken 3 updates"])


def change_one_weight(model):
    """The file keeps its name, size and time."""
    file, tensors = model / "model.safetensors", read_tensors(model)
    before = file.stat()
    tensors["transformer.ln_f.bias"][0] += 1
    save_file(tensors, file, metadata={"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


@pytest.mark.parametrize("command", [None, "eval", "export"])
def test_a_changed_weight_is_refused(halfway, command):
    change_one_weight(halfway.folder / "model")
    halfway.refused(command=command, naming=[halfway.place("model.path"), "content of model.path"])


def test_a_changed_configuration_is_refused(halfway):
    config = halfway.folder / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"layer_norm_epsilon": 0.1}))
    halfway.refused(naming=["content of model.path"])


@pytest.mark.parametrize("key", ["data.files", "data.valid_files"])
def test_a_changed_corpus_is_refused_until_it_is_allowed(halfway, key):
    write_ids(halfway.folder / halfway.settings[key], random_ids(161, seed=9))
    halfway.call("prepare")
    halfway.refused(naming=[halfway.place(key), f"content of {key}"])
    assert halfway.train(f"run.allow_change={key}").printed_steps() == [4, 5, 6]


def test_a_changed_tokenizer_is_refused(job):
    (job.folder / "text.txt").write_text("Few words, often repeated. " * 50)
    job.set({"model.path": describe_model(job.folder / "model", tokenizer="byte-level")})
    job.set({"model.init": "random", "data.files": "text.txt"})
    job.train("run.stop_at=3", status=STOPPED)
    job.set({"model.tokenizer": TOKENIZERS / "sentencepiece"})
    job.call("prepare")
    job.refused(naming=[job.place("model.tokenizer"), "content of model.tokenizer"])


def test_a_run_whose_files_have_all_moved_continues(template, halfway):
    for name in ("model", "train.jsonl", "valid.jsonl", "runs"):
        (halfway.folder / name).rename(halfway.folder / f"moved {name}")
    shutil.rmtree(halfway.folder / "datasets")
    halfway.set({"model.path": "moved model", "run.dir": "moved runs/job"})
    halfway.set({"data.files": "moved train.jsonl", "data.valid_files": "moved valid.jsonl"})
    run = halfway.train()
    assert run.printed_steps() == [4, 5, 6]
    assert_same_run(run, template[1])


def test_the_keys_of_operation_may_change(template, halfway):
    halfway.set({"schedule.micro_batch": 1, "run.log_every": 2, "run.max_hours": 5})
    halfway.set({"checkpoint.every": 1, "checkpoint.keep": 1, "validation.batches": 1})
    run = halfway.train()
    assert run.printed_steps() == [4, 6]
    assert_same_losses(run, template[1])


def test_a_finished_run_says_so_and_changes_nothing(each_job):
    each_job.train()
    before = snapshot(each_job.folder)
    for ranks in (1, 2):
        assert "the run is finished" in each_job.train(ranks=ranks).stdout
    assert snapshot(each_job.folder) == before
    each_job.refused("schedule.steps=9", naming=["run.allow_change=schedule.steps"])


def test_a_finished_run_is_extended_and_keeps_what_it_had(each_job):
    each_job.set({"schedule.decay": "constant", "checkpoint.keep": 1, "checkpoint.every": 1})
    first = each_job.train()
    earlier_losses, earlier_export = first.log()["train/loss"], snapshot(first.export)
    run = each_job.train("schedule.steps=9", "run.allow_change=schedule.steps")
    assert run.printed_steps() == [7, 8, 9]
    assert run.saved_steps() == [6, 9]
    assert list(run.log()["train/step"]) == list(range(1, 10))
    assert list(run.log()["train/loss"][:6]) == list(earlier_losses)
    assert snapshot(run.path / "export-step-000006") == earlier_export
    assert "the run is finished" in each_job.train("schedule.steps=9").stdout


def test_a_run_may_be_cut_short_at_its_checkpoint(halfway):
    run = halfway.train("schedule.steps=3", "run.allow_change=schedule.steps")
    assert not run.printed_steps()
    assert json.loads((run.export / "llmtrain.json").read_text())["step"] == 3
    assert "the run is finished" in halfway.train("schedule.steps=3").stdout
