"""log.h5 and the printed lines."""

import re

import numpy as np
import pytest
from harness import (
    MODELS,
    STOPPED,
    assert_identical,
    random_ids,
    read_attributes,
    read_tensors,
    write_ids,
)

from reference import Model

SERIES = {
    "train": {"step", "loss", "lr", "grad_norm", "tokens", "fill", "target_ratio"}
    | {"tokens_per_second", "samples_per_second", "seconds", "unix_seconds"},
    "valid": {"step", "loss", "perplexity"},
    "restarts": {"step", "ranks", "unix_seconds"},
}
OWN_SERIES = {
    "maskllm": {"scale", "temperature", "regulariser", "max_probability", "mask_change"},
    "pretrain": {"tflops", "mfu"},
    "lora": {"perplexity"},
    "speculator": {"stage"},
}
# Other tests look into these, which may be 0 or missing.
DETAILS = re.compile(
    r"train/(seconds_in|memory_gib)_|\w+/(accuracy|precision|recall|f1|tokens_per_pass|head_|task_)"
)


def test_the_log_holds_every_update_once(each_job, recipe):
    each_job.set({"validation.every": 2, "run.log_every": 4})
    each_job.set_for("speculator", {"speculator.stage1_steps": 6})
    each_job.train("run.stop_at=2", ranks=2, status=STOPPED)
    run = each_job.train()
    log = run.log()
    for name in (
        "bytes_sent_data",
        "bytes_sent_state",
        "seconds_waited_data",
        "seconds_waited_state",
        "slowest_rank",
        "seconds_behind",
    ):
        assert np.isnan(log.pop(f"train/{name}")).tolist() == [False] * 2 + [True] * 4
    for name in list(filter(DETAILS.match, log)):
        assert log.pop(name).shape == log[f"{name.split('/')[0]}/step"].shape
    assert set(log) == {f"{group}/{name}" for group in SERIES for name in SERIES[group]} | {
        f"train/{name}" for name in OWN_SERIES[recipe]
    }
    for name, values in log.items():
        assert values.shape == log[f"{name.split('/')[0]}/step"].shape
        assert (values > 0).all()
    assert list(log["train/step"]) == [1, 2, 3, 4, 5, 6]
    assert list(log["train/tokens"]) == list(64 * log["train/step"])
    assert list(log["valid/step"]) == [2, 4, 6]
    heads = 3 if recipe == "speculator" else 1
    assert log["valid/perplexity"] == pytest.approx(np.exp(log["valid/loss"] / heads))
    assert read_attributes(run.path / "log.h5") == {"format": "llmtrain log"} | dict.fromkeys(
        ["format_version", "ranks", "tensor", "pipeline", "context", "expert"], 1
    )


def test_pretraining_logs_both_of_its_usual_rates(job):
    job.set({"run.recipe": "pretrain", "model.path": MODELS / "gpt2"})
    run = job.train(ranks=2)
    log, tensors = run.log(), read_tensors(MODELS / "gpt2")
    parameters = sum(tensor.size for tensor in tensors.values())
    assert f"{parameters:,} parameters" in run.stdout
    speed = log["train/tokens_per_second"] / 2
    assert log["train/tflops"] == pytest.approx(6 * parameters * speed / 1e12)
    assert np.ptp(log["train/mfu"] / speed) < 1e-9 * log["train/mfu"][0] / speed[0]


@pytest.mark.parametrize("one_in", [1, 4])
def test_reported_flops_count_the_head_only_for_tokens_that_carry_loss(job, one_in):
    vocabulary, width, length = 8192, 64, 128
    sizes = {"path": None, "family": "gpt2", "vocabulary": vocabulary, "width": width}
    job.set({f"model.{key}": value for key, value in (sizes | {"layers": 1, "heads": 2}).items()})
    job.set({"run.recipe": "pretrain", "data.seq_len": length, "data.valid_files": "train.jsonl"})
    ids = random_ids(4 * length + 1)
    write_ids(job.folder / "train.jsonl", ids, scored=np.arange(len(ids)) % one_in == 0)
    figures = job.train("run.benchmark=T").figures()

    block, attention, head = 2 * 12 * width**2, 2 * length * width, 2 * vocabulary * width
    per_token = 3 * (block + attention + head / one_in) / 1e9
    # Both figures come from one time, and are printed to a tenth.
    expected = pytest.approx(figures["tokens_per_second"] * per_token, abs=0.05 * (1 + per_token))
    assert figures["gflops"] == expected


def test_a_lost_log_comes_back_with_the_next_launch(job):
    (job.train("run.stop_at=3", status=STOPPED).path / "log.h5").write_text("not HDF5")
    assert_identical(job.train().history(), job.train(into="whole").history())


def test_one_rank_prints_the_layout_each_update_and_the_export(job):
    run = job.train(ranks=2)
    lines = run.stdout.splitlines()
    assert re.match(r"device: cpu .*; precision: fp32; ranks: 2; layout: data 2", lines[0])
    figures = r"loss=(\S+) lr=(\S+) grad_norm=(\S+) tokens/s=\d+ peak=\d+% waiting=\d+%"
    figures += r" memory=\S+GiB left=\S+"
    printed = np.array(re.findall(rf"^step (\d+) {figures}$", run.stdout, re.MULTILINE), float)
    logged = [run.log()[f"train/{name}"] for name in ("step", "loss", "lr", "grad_norm")]
    np.testing.assert_allclose(printed.T, logged, rtol=1e-3)
    assert lines[-2] == "exported to runs/job/export"
    assert not run.stderr


def test_periodic_validation_scores_the_same_first_rows_and_the_last_one_all(job):
    ids = random_ids(150)
    write_ids(job.folder / "valid.jsonl", ids)
    job.set({"run.recipe": "pretrain", "schedule.lr": 1e-20})
    run = job.train("validation.every=2", "validation.batches=1", ranks=3)
    losses = Model.load(MODELS / "llama").token_losses(ids, 16)
    expected = [losses[:64].mean(), losses[:64].mean(), losses.mean()]
    assert run.log()["valid/loss"] == pytest.approx(expected, rel=1e-5)


def test_a_run_without_validation_data_has_empty_series(job):
    log = job.train("data.valid_files=", "data.split=1").log()
    assert [log[f"valid/{name}"].shape for name in SERIES["valid"]] == [(0,)] * 3
