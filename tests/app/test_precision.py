"""Lower precisions follow fp32, and lose no small update."""

import numpy as np
import pytest
from harness import (
    EXPOSE_GRADIENT,
    FAILED,
    MODEL_RECIPES,
    MODELS,
    STOPPED,
    VOCABULARY,
    assert_agree,
    assert_one_message,
    assert_same_run,
    copy_model,
    describe_model,
    random_ids,
    read_tensors,
    tiny_job,
    write_ids,
)
from safetensors.numpy import save_file

LOWER = ["bf16", "fp16", "fp8"]


def learnable_ids(count):
    """A chain in which the last two tokens allow four successors."""
    generator = np.random.default_rng(0)
    successors = generator.integers(VOCABULARY, size=(2, VOCABULARY, 4))
    ids = [0, 1]
    for choice in generator.integers(4, size=count):
        ids.append(successors[ids[-2] % 2, ids[-1], choice])
    return ids


@pytest.fixture(scope="module")
def curves(tmp_path_factory):
    """Each recipe's job and its fp32 run. The mask is learnt on the trained model."""
    folder = tmp_path_factory.mktemp("curves")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    model = {"model.path": describe_model(folder / "model", **sizes), "model.init": "random"}
    found = {}
    for recipe in ["lora", "pretrain", "maskllm", "speculator"]:
        (folder / recipe).mkdir()
        job = tiny_job(folder / recipe, recipe)
        write_ids(job.folder / "train.jsonl", learnable_ids(110_000))
        job.set(model | {"data.seq_len": 32, "schedule.steps": 200, "schedule.global_batch": 16})
        job.set({"schedule.warmup_steps": 20, "run.log_every": 50})
        # A soft mask has far to go, and rounding cannot make it jump.
        job.set_for("maskllm", {"maskllm.noise": 1, "maskllm.graded": False})
        job.set_for("lora", {"lora.rank": 16, "lora.targets": ["all-linear", "lm_head"]})
        # In the second stage, rounding would lead to another text.
        job.set_for("speculator", {"speculator.stage1_steps": 200, "schedule.lr": 0.005})
        found[recipe] = job, job.train()
        if recipe == "pretrain":
            model = {"model.path": found[recipe][1].export}
    return found


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_hard_mask_ends_within_one_percent_of_fp32(curves, precision):
    job, _ = curves["maskllm"]
    exact, rounded = (
        job.train("maskllm.noise=0", "maskllm.graded=T", f"run.precision={p}", into=f"hard-{p}")
        for p in ("fp32", precision)
    )
    np.testing.assert_allclose(rounded.log()["valid/loss"], exact.log()["valid/loss"], rtol=0.01)


@pytest.mark.parametrize(
    "change", [*(f"run.precision={p}" for p in LOWER), "optimizer.moments=bf16"]
)
def test_the_loss_curve_stays_within_one_percent_of_fp32(curves, recipe, change):
    job, exact = curves[recipe]
    expected = exact.log()["train/loss"]
    losses = job.train(change, into=change).log()["train/loss"]
    assert expected[-10:].mean() < 0.9 * expected[0]
    assert not np.array_equal(losses, expected)
    np.testing.assert_allclose(losses, expected, rtol=0.01)


@pytest.mark.parametrize("precision", LOWER)
def test_a_restart_is_exact_with_rounded_moments(each_job, precision):
    each_job.set({"run.precision": precision, "optimizer.moments": "bf16"})
    each_job.train("run.stop_at=3", status=STOPPED)
    assert_same_run(each_job.train(), each_job.train(into="unbroken"))


def test_small_updates_add_up_in_bf16(each_job):
    each_job.set({"schedule.steps": 1000, "schedule.lr": 1e-5, "schedule.decay": "constant"})
    each_job.set({"schedule.global_batch": 1, "validation.every": 0, "run.log_every": 500})
    each_job.set_for("speculator", {"speculator.stage1_steps": 1000})
    start = each_job.train("run.stop_at=0", into="fp32", status=STOPPED).arrays("value")

    def movement(run):
        ends = run.arrays("value")
        names = [name for name in ends if name.endswith(("gain", "gates", ".down", "ln.0.weight"))]
        return np.array([np.linalg.norm(ends[name] - start[name]) for name in names])

    exact = movement(each_job.train(into="fp32"))
    each_job.set({"run.precision": "bf16"})
    each_job.train("run.stop_at=500", status=STOPPED)
    resumed = each_job.train()
    assert exact.min() > 0
    np.testing.assert_allclose(movement(resumed), exact, rtol=0.1)
    assert_same_run(resumed, each_job.train(into="unbroken"))


def test_many_micro_batches_add_up_in_bf16(each_job):
    row = random_ids(16)
    write_ids(each_job.folder / "train.jsonl", [*np.tile(row, 512), *row[:4]])
    each_job.set_for("speculator", {"speculator.stage1_steps": 1})
    each_job.set({"run.precision": "bf16", "schedule.steps": 1, "schedule.micro_batch": 1})
    one, many = (
        each_job.train(f"schedule.global_batch={rows}", *EXPOSE_GRADIENT, into=f"rows-{rows}")
        for rows in (1, 512)
    )
    assert_agree(many.arrays("mean"), one.arrays("mean"))


def test_rounded_moments_still_decay(job):
    """Rounded to nearest, a variance that shrinks by a thousandth an update would never move."""
    job.set({"run.recipe": "pretrain", "schedule.steps": 600, "optimizer.beta2": 0.999})
    job.set({"schedule.global_batch": 1, "validation.every": 0, "run.log_every": 600})
    exact, rounded = (
        sum(
            array.sum()
            for array in job.train(f"optimizer.moments={kind}", into=kind)
            .arrays("variance")
            .values()
        )
        for kind in ("fp32", "bf16")
    )
    assert rounded == pytest.approx(exact, rel=0.03)


def scaled_model(folder, name, factor):
    model = copy_model("gpt2", folder)
    tensors = read_tensors(MODELS / "gpt2")
    tensors[name] *= factor
    save_file(tensors, model / "model.safetensors")
    return model


@pytest.mark.parametrize("recipe", MODEL_RECIPES)
def test_an_update_that_overflows_in_fp16_is_done_again_at_a_lower_scale(each_job):
    model = scaled_model(each_job.folder / "steep", "transformer.ln_f.weight", 300)
    each_job.set({"model.path": model, "model.dropout": 0, "schedule.steps": 2})
    exact = each_job.train(into="fp32").log()
    log = each_job.train("run.precision=fp16").log()
    assert 1 < log["train/loss_scale"][0] < 1024 * 64
    assert log["train/grad_norm"][0] == pytest.approx(exact["train/grad_norm"][0], rel=0.05)


@pytest.mark.parametrize(
    ("precision", "factor"), [("fp16", 1e7), ("fp8", np.inf), ("fp32", np.nan)]
)
def test_a_gradient_that_stays_not_finite_ends_the_run(each_job, precision, factor):
    model = scaled_model(each_job.folder / "broken", "transformer.h.0.mlp.c_fc.weight", factor)
    each_job.set_for("maskllm", {"maskllm.prior": "magnitude"})
    run = each_job.train(f"model.path={model}", f"run.precision={precision}", status=FAILED)
    assert_one_message(run, "update 1", "not finite")
    assert not run.saved_steps()


def test_calibration_names_the_layer_whose_inputs_overflow(job):
    model = scaled_model(job.folder / "broken", "transformer.h.0.mlp.c_fc.weight", 1e7)
    run = job.train(f"model.path={model}", "run.precision=fp16", status=FAILED)
    assert_one_message(run, "h.0.mlp.c_proj", "not finite", "bf16")
