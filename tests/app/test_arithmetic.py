"""Losses and gradients are those of the whole batch, however it is cut."""

import numpy as np
import pytest
from harness import (
    EXPOSE_GRADIENT,
    FAMILIES,
    MODELS,
    REFUSED,
    STOPPED,
    VOCABULARY,
    as_stored,
    assert_agree,
    assert_identical,
    assert_same_losses,
    random_ids,
    read_config,
    tiny_job,
    valid_ids,
    write_ids,
)
from safetensors.numpy import load_file

from reference import Model, candidates, softmax

SEQ_LEN = 96
TARGETS_BY_ROW = [1, 96, 2, 0, 40, 7, 95, 13]
IDS = random_ids(len(TARGETS_BY_ROW) * SEQ_LEN + 1, seed=3)
SCORED = np.concatenate([[False], *(np.arange(SEQ_LEN)[::-1] < n for n in TARGETS_BY_ROW)])

SHARPNESS, REWARD = 50, 1e-3
# The reference could not draw the noise.
NOISELESS = {
    "maskllm.noise": 0,
    "maskllm.hard": False,
    "maskllm.scale_start": SHARPNESS,
    "maskllm.temperature_start": 1,
    "maskllm.regulariser": REWARD,
}
OBJECTIVES = {
    "pretrain": ("pretrain", {}),
    "mask": ("maskllm", NOISELESS | {"maskllm.distillation": 0}),
    "distilled": ("maskllm", NOISELESS | {"maskllm.distillation": 0.7}),
    "joint": ("maskllm", NOISELESS | {"maskllm.distillation": 0.4, "maskllm.weight_lr": 1e-3}),
}


def predictions(model):
    return softmax(np.concatenate([model.logits(row) for row in IDS[:-1].reshape(-1, SEQ_LEN)]))


class UnevenBatch:
    """One update on rows that hold from no target to all, with the objective in numpy."""

    def __init__(self, folder, recipe, settings):
        self.job = tiny_job(folder, recipe, "qwen2")
        write_ids(folder / "train.jsonl", IDS, SCORED)
        self.job.set({"data.seq_len": SEQ_LEN, "schedule.global_batch": 8, "schedule.steps": 1})
        self.job.set(settings)
        self.base = Model.load(MODELS / "qwen2")
        self.labels = np.eye(VOCABULARY)[IDS[1:]]
        share = settings.get("maskllm.distillation", 0)
        self.targets = (1 - share) * self.labels + share * predictions(self.base)
        self.start = self.job.train("run.stop_at=0", into="start", status=STOPPED).arrays("value")
        self.whole = self.job.train(*EXPOSE_GRADIENT, into="whole")

    def model_of(self, values):
        weights = {name: x for name, x in values.items() if not name.endswith(".gates")}
        return self.base.replacing(as_stored(weights, self.base.config))

    def loss_and_objective(self, values):
        masks = {
            name.removesuffix(".gates"): np.einsum(
                "rkg,ks->rgs", softmax(SHARPNESS * gates.astype(float), axis=1), candidates(2)
            ).reshape(len(gates), -1)
            for name, gates in values.items()
            if name.endswith(".gates")
        }

        def masked(model):
            return {k: model.tensors[k] * m for k, m in as_stored(masks, model.config).items()}

        model = self.model_of(values)
        surprise = -np.log(predictions(model.replacing(masked(model))))
        loss, objective = (
            (surprise * wanted)[SCORED[1:]].sum(axis=1).mean()
            for wanted in (self.labels, self.targets)
        )
        # In the regulariser the weights are constants.
        kept = sum((weights**2).sum() for weights in masked(self.base).values())
        return loss, objective - REWARD * kept

    def slope(self, name, direction, step=1e-6):
        ahead, behind = (
            self.loss_and_objective(self.start | {name: self.start[name] + shift * direction})[1]
            for shift in (step, -step)
        )
        return (ahead - behind) / (2 * step)


@pytest.fixture(scope="module", params=OBJECTIVES)
def batch(request, tmp_path_factory):
    return UnevenBatch(tmp_path_factory.mktemp("uneven"), *OBJECTIVES[request.param])


def test_the_loss_is_the_mean_over_all_scored_tokens(batch):
    expected, _ = batch.loss_and_objective(batch.start)
    assert batch.whole.log()["train/loss"] == pytest.approx([expected], rel=1e-5)


def test_every_gradient_is_the_slope_of_the_objective(batch):
    random = np.random.default_rng(0)
    gradients = batch.whole.arrays("mean")
    for name, gradient in gradients.items():
        direction = random.standard_normal(gradient.shape)
        error = (gradient * direction).sum() - batch.slope(name, direction)
        assert abs(error) <= 1e-4 * np.linalg.norm(gradient), name
    norm = np.linalg.norm([np.linalg.norm(gradient) for gradient in gradients.values()])
    assert batch.whole.log()["train/grad_norm"] == pytest.approx([norm], rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "micro_batch"), [(1, 1), (1, 3), (1, 4), (2, 1), (2, 4), (3, 2), (4, 1)]
)
def test_micro_batches_and_ranks_change_only_rounding(batch, ranks, micro_batch):
    run = batch.job.train(
        *EXPOSE_GRADIENT,
        f"schedule.micro_batch={micro_batch}",
        ranks=ranks,
        into=f"cut-{ranks}-{micro_batch}",
    )
    assert f"micro-batch: {micro_batch} x" in run.stdout
    assert run.log()["train/loss"] == pytest.approx(batch.whole.log()["train/loss"], rel=1e-5)
    assert_agree(run.arrays("mean"), batch.whole.arrays("mean"))


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_those_of_autograd(tmp_path, family):
    expected = load_file(MODELS / f"{family}-expected.safetensors")
    tokens, scored = expected.pop("tokens").astype(int), expected.pop("scored").reshape(2, -1) > 0
    # Windows overlap by a token, so a row is one longer here: its last target carries no loss.
    unscored_first = np.pad(scored, [(0, 0), (1, 0)])
    job = tiny_job(tmp_path, "pretrain", family)
    write_ids(tmp_path / "train.jsonl", [*tokens.ravel(), 0], [*unscored_first.ravel(), False])
    job.set({"data.seq_len": tokens.shape[1], "schedule.global_batch": 2, "schedule.steps": 1})
    run = job.train(*EXPOSE_GRADIENT, "model.dropout=0")
    assert run.log()["train/loss"][0] == pytest.approx(expected.pop("loss"), rel=1e-5)
    del expected["logits"]
    assert_agree(as_stored(run.arrays("mean"), read_config(MODELS / family)), expected)


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 1), (1, 3), (2, 3), (4, 8)])
def test_eval_scores_every_target_once_with_a_short_last_row(job, ranks, micro_batch):
    ids, scored = IDS[:-50], SCORED[:-50] | (np.arange(len(IDS) - 50) > 700)
    write_ids(job.folder / "valid.jsonl", ids, scored)
    job.set({"data.seq_len": SEQ_LEN, "schedule.micro_batch": micro_batch})
    loss = Model.load(MODELS / "llama").loss(ids, SEQ_LEN, scored)
    assert job.call("eval", ranks=ranks).figures() == pytest.approx(
        {"loss": loss, "perplexity": np.exp(loss), "tokens": scored.sum()}, rel=1e-5
    )


@pytest.mark.parametrize("ranks", [1, 3])
def test_whole_windows_predict_all_but_their_first_tokens(job, ranks):
    windows = np.reshape(valid_ids(job)[:144], (9, 16))
    loss = np.mean([Model.load(MODELS / "llama").loss(window, 16) for window in windows])
    job.set({"validation.protocol": "whole_windows"})
    assert job.call("eval", ranks=ranks).figures() == pytest.approx(
        {"loss": loss, "perplexity": np.exp(loss), "tokens": 9 * 15}, rel=1e-5
    )
    write_ids(job.folder / "valid.jsonl", random_ids(15))
    assert "nothing to score" in job.call("eval", status=REFUSED).stderr


def test_ranks_may_outnumber_the_rows(each_job):
    each_job.set({"schedule.global_batch": 2, "schedule.steps": 3, "model.dropout": 0.1})
    write_ids(each_job.folder / "valid.jsonl", random_ids(9))
    alone, crowd = each_job.train(into="alone"), each_job.train(ranks=5)
    assert_same_losses(crowd, alone)
    assert_agree(crowd.state(), alone.state())


def test_an_update_without_a_target_changes_nothing(each_job):
    write_ids(each_job.folder / "train.jsonl", random_ids(36), np.arange(36) <= 16)
    each_job.set_for("speculator", {"speculator.stage1_steps": 4})
    each_job.set({"schedule.global_batch": 1, "schedule.steps": 4, "checkpoint.keep_every": 1})
    run = each_job.train(ranks=2)
    skipped = 1 + np.flatnonzero(np.isnan(run.log()["train/loss"]))
    assert len(skipped) == 2
    assert f"step {skipped[1]} skipped" in run.stdout
    assert_identical(run.state(skipped[1]), run.state(skipped[1] - 1))


def test_updates_follow_adamw_with_clipping_and_decay(each_job, recipe):
    beta1, beta2, eps, decay, clip = 0.7, 0.8, 1e-3, 0.3, 0.05
    each_job.set({"optimizer.beta1": beta1, "optimizer.beta2": beta2, "optimizer.eps": eps})
    each_job.set({"optimizer.weight_decay": decay, "optimizer.clip": clip})
    run = each_job.train("checkpoint.keep_every=1")
    step = 3
    before, after, rate = run.state(step - 1), run.state(step), run.log()["train/lr"][step - 1]
    expected, squares = dict(after), 0
    for name in run.arrays("value"):
        mean = after[f"mean/{name}"].astype(float)
        gradient = (mean - beta1 * before[f"mean/{name}"]) / (1 - beta1)
        squares += (gradient**2).sum()
        variance = beta2 * before[f"variance/{name}"] + (1 - beta2) * gradient**2
        direction = mean / (1 - beta1**step) / (np.sqrt(variance / (1 - beta2**step)) + eps)
        is_spared = name.endswith((".gain", ".bias")) and recipe != "speculator"
        shrink = 1 if is_spared else 1 - rate * decay
        expected[f"variance/{name}"] = variance
        expected[f"value/{name}"] = shrink * before[f"value/{name}"] - rate * direction
    assert np.sqrt(squares) == pytest.approx(clip, rel=1e-4)
    assert_agree(after, expected, tolerance=1e-6)


def test_bf16_follows_fp32(each_job):
    exact, rounded = each_job.train(into="fp32"), each_job.train("run.precision=bf16")
    np.testing.assert_allclose(rounded.log()["train/loss"], exact.log()["train/loss"], rtol=2**-6)


def test_training_learns_a_pattern(each_job):
    for name in ("train.jsonl", "valid.jsonl"):
        write_ids(each_job.folder / name, np.arange(161) % 7)
    loss = each_job.train("schedule.steps=100", "schedule.lr=0.02").log()["valid/loss"][-1]
    assert loss < 0.6 * Model.load(MODELS / "llama").loss(np.arange(161) % 7, 16)
