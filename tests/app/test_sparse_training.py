"""Other patterns, excluded layers, weights that train with the gates, and sparse fine-tuning."""

import re

import numpy as np
import pytest
from harness import (
    MODELS,
    ROOT,
    STOPPED,
    as_stored,
    assert_agree,
    assert_identical,
    assert_same_losses,
    assert_same_run,
    copy_model,
    describe_model,
    read_config,
    read_tensors,
    tiny_job,
    valid_ids,
)
from safetensors.numpy import save_file

from masks import assert_masked, exported_masks, linear_weights
from reference import Model


@pytest.mark.parametrize(("n", "m"), [(1, 2), (1, 4), (2, 3), (4, 8), (2, 16)])
def test_any_pattern_is_learnt_and_exported(job, n, m):
    described = describe_model(job.folder / "described", "gpt2", n_embd=48, n_inner=96)
    base = tiny_job(job.folder, "pretrain").train(
        f"model.path={described}", "model.init=random", into="base"
    )
    job.set({"model.path": base.export, "maskllm.n": n, "maskllm.m": m, "schedule.lr": 0.02})
    run = job.train(ranks=2)
    assert_masked(run.export, base.export, n, m)
    assert run.log()["train/mask_change"].sum() > 0
    loss = Model.load(run.export).loss(valid_ids(job), 16)
    assert run.log()["valid/loss"][-1] == pytest.approx(loss, rel=1e-5)


def test_excluded_layers_have_no_gates(job):
    dense = [name for name in linear_weights(MODELS / "llama") if ".0." in name or "down" in name]
    run = job.train("maskllm.exclude=layers.0,down_proj")
    assert_masked(run.export, MODELS / "llama", dense_layers=dense)
    assert len(run.arrays("value")) == 3


@pytest.mark.parametrize(
    ("override", "naming"),
    [
        ("maskllm.exclude=layer.0", ["'layer.0' names no", "model.layers.0.mlp.down_proj"]),
        ("maskllm.exclude=v_proj", ["q_proj", "one matrix"]),
        ("maskllm.exclude=layers", ["nothing to mask"]),
        ("maskllm.noise=0 maskllm.draws=2", ["all draws are the same"]),
        ("maskllm.n=4", ["below maskllm.m"]),
        ("maskllm.m=8", ["20 inputs", "q_proj"]),
        ("maskllm.m=16 maskllm.n=8", ["12870 candidate masks"]),
        ("maskllm.prior=none schedule.steps=0", ["exports its prior"]),
        ("maskllm.prior=wanda maskllm.damping=0.1", ["does nothing with the prior 'wanda'"]),
    ],
)
def test_a_contradiction_is_refused(job, override, naming):
    job.refused(*override.split(), naming=naming)


@pytest.mark.parametrize(
    ("shape", "rows", "eps"), [("llama-2-7b", 256, 1e-5), ("distilgpt2", 4, 1.3e-4)]
)
def test_defaults_follow_the_size_of_the_model(job, shape, rows, eps):
    job.set({"model.path": ROOT / f"inputs/shapes/{shape}.json", "model.init": "random"})
    job.set({"run.device": None, "data.seq_len": None, "schedule.global_batch": None})
    deck = job.call("check", "--ranks", 64, "--gpu-gib", 80).stdout
    assert f"global_batch = {rows}\n" in deck
    assert float(re.search(r" eps = (\S+)", deck)[1]) == eps


@pytest.mark.parametrize("stored", [(), ("maskllm.weight_lr=1e-3",)])
def test_the_mask_change_is_the_share_of_groups_with_a_new_winner(job, stored):
    run = job.train("checkpoint.keep_every=1", "schedule.lr=0.01", *stored, ranks=2)

    def winners(step):
        gates = (g for name, g in run.arrays("value", step).items() if name.endswith(".gates"))
        return np.concatenate([values.argmax(axis=1).ravel() for values in gates])

    expected = [(winners(step) != winners(step - 1)).mean() for step in range(2, 7)]
    assert min(expected) > 0
    assert run.log()["train/mask_change"][1:] == pytest.approx(expected)


@pytest.fixture
def joint(job):
    job.set({"model.path": MODELS / "gpt2", "maskllm.weight_lr": 1e-4})
    return job


def test_joint_training_exports_the_trained_weights_under_the_mask(joint):
    run = joint.train(ranks=2)
    masters = {name: x for name, x in run.arrays("value").items() if not name.endswith(".gates")}
    expected = as_stored(masters, read_config(run.export))
    assert all((x != expected[name]).any() for name, x in read_tensors(MODELS / "gpt2").items())
    expected |= {k: np.where(mask.T, expected[k], 0) for k, mask in exported_masks(run).items()}
    assert_identical(read_tensors(run.export), expected)
    loss = Model.load(run.export).loss(valid_ids(joint), 16)
    assert run.log()["valid/loss"][-1] == pytest.approx(loss, rel=1e-5)

    (dense,) = (line for line in run.stdout.splitlines() if line.startswith("  dense "))
    dense_loss = Model.load(MODELS / "gpt2").loss(valid_ids(joint), 16)
    assert float(dense.split()[-1]) == pytest.approx(np.exp(dense_loss), rel=1e-5)
    joint.set({"maskllm.weight_lr": None})
    assert joint.call("eval").figures()["loss"] == pytest.approx(loss, rel=1e-5)


def test_weights_and_gates_each_take_their_own_rate(joint):
    joint.set({"optimizer.weight_decay": 0, "optimizer.eps": 1e-12, "schedule.steps": 1})
    start = joint.train("run.stop_at=0", status=STOPPED).arrays("value")
    for name, values in joint.train().arrays("value").items():
        rate = 0.002 if name.endswith(".gates") else 1e-4
        assert abs(values - start[name]).max() == pytest.approx(rate, rel=0.01), name


@pytest.mark.parametrize("pace", ["late", "early"])
def test_joint_training_survives_restarts_ranks_and_offload(joint, pace):
    joint.set({"maskllm.noise": 1, "maskllm.draws": 2, "maskllm.distillation": 0.5})
    whole = joint.train(into="whole")
    joint.train("run.stop_at=3", status=STOPPED)
    assert_same_run(joint.train(), whole)
    spread = joint.train(
        "memory.offload=all", ranks=3, into="spread", env={"LLMTRAIN_TEST_DEVICE": pace}
    )
    assert_same_losses(spread, whole)
    assert_agree(spread.arrays("mean"), whole.arrays("mean"))


@pytest.mark.parametrize(("n", "precision"), [(2, "fp32"), (3, "bf16")])
def test_fine_tuning_keeps_the_zeros_of_a_sparse_model(job, n, precision):
    job.set({"model.path": MODELS / "gpt2", "schedule.steps": 0, "maskllm.n": n})
    sparse = job.train("maskllm.exclude=h.1.mlp", into="sparse").export
    tuning = tiny_job(job.folder, "pretrain")
    tuning.set({"model.path": sparse, "run.precision": precision})
    tuning.train("run.stop_at=3", status=STOPPED)
    run = tuning.train(ranks=2)
    assert "6 of the model's matrices are N:M sparse" in run.stdout
    before = linear_weights(sparse)
    for name, after in linear_weights(run.export).items():
        assert ((after.view(np.uint32) == 0) == (before[name] == 0)).all()
        assert (after != before[name])[before[name] != 0].all()


def test_stray_zeros_and_a_layer_of_zeros_are_not_sparsity(tmp_path):
    model = copy_model("gpt2", tmp_path / "model")
    tensors = read_tensors(model)
    tensors["transformer.h.0.mlp.c_proj.weight"][:] = 0
    tensors["transformer.h.1.mlp.c_fc.weight"][::2, :-1] = 0
    save_file(tensors, model / "model.safetensors")
    run = tiny_job(tmp_path, "pretrain").train(f"model.path={model}", ranks=2)
    assert all(weights.all() for weights in linear_weights(run.export).values())
