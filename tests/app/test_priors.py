"""The one-shot masks are those of their definitions, on any number of ranks."""

import numpy as np
import pytest
from harness import (
    MODELS,
    REFUSED,
    STOPPED,
    assert_agree,
    assert_identical,
    assert_one_message,
    copy_model,
    describe_model,
    random_ids,
    read_tensors,
    tiny_job,
    write_ids,
)
from safetensors.numpy import save_file

from masks import (
    as_output_by_input,
    assert_masked,
    exported_masks,
    linear_weights,
    read_masks,
    share_of_equal_groups,
)
from reference import Model, candidates

CALIBRATED = ["wanda", "sparsegpt", "sparsegpt_update"]
# More than two of the chunks that ranks share.
SEQ_LEN, ROWS = 96, 50
IDS = random_ids(ROWS * SEQ_LEN + 1, seed=5)


def keep_largest(scores, n, m):
    order = np.argsort(-scores.reshape(-1, m), axis=1, kind="stable").argsort(axis=1)
    return (order < n).reshape(scores.shape)


def one_shot(prior, weights, inputs, n, m):
    """The mask and the weights. SparseGPT is stated as Optimal Brain Surgeon, with no Cholesky."""
    squares = (inputs**2).sum(axis=0)
    if prior == "wanda":
        return keep_largest(abs(weights) * np.sqrt(squares), n, m), weights
    hessian = 2 / ROWS * inputs.T @ inputs + np.diag(squares == 0)
    inverse = np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * np.eye(len(hessian)))
    # Row j becomes that of the inverse Hessian of the columns from j on.
    for j in range(len(inverse)):
        inverse[j + 1 :] -= np.outer(inverse[j + 1 :, j] / inverse[j, j], inverse[j])
    current = weights * (squares > 0)
    if prior == "sparsegpt":
        return keep_largest(current**2 / inverse.diagonal(), n, m), weights
    mask = np.zeros(weights.shape, bool)
    for j in range(len(inverse)):
        if j % m == 0:
            group = slice(j, j + m)
            mask[:, group] = keep_largest(current[:, group] ** 2 / inverse.diagonal()[group], n, m)
        current -= np.outer(current[:, j] * ~mask[:, j] / inverse[j, j], inverse[j])
    return mask, current


def prune(base, prior, order, n=2, m=4, dense_layers=()):
    """The masks and the pruned matrices, as [output, input]."""
    model, masks, pruned = Model.load(base), {}, {}
    for block in (".0.", ".1."):
        if block == ".0." or order == "pruned":
            stored = {name: as_output_by_input(name, values) for name, values in pruned.items()}
            inputs = model.replacing(stored).linear_inputs(IDS[:-1].reshape(ROWS, SEQ_LEN))
        for name, weights in linear_weights(base).items():
            if block in name and name not in dense_layers:
                masks[name], kept = one_shot(prior, weights.astype(float), inputs[name], n, m)
                pruned[name] = kept * masks[name]
    return masks, pruned


def pruning_job(folder, model):
    job = tiny_job(folder, "maskllm")
    write_ids(folder / "train.jsonl", IDS)
    job.set({"model.path": model, "data.seq_len": SEQ_LEN, "schedule.steps": 0})
    return job


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose MLP spans several of SparseGPT's blocks, and two of its tiles."""
    folder = tmp_path_factory.mktemp("wide")
    shape = {"hidden_size": 24, "intermediate_size": 312, "initializer_range": 0.2}
    described = describe_model(folder / "described", **shape)
    job = tiny_job(folder, "pretrain")
    return job.train(f"model.path={described}", "model.init=random", "schedule.steps=0").export


@pytest.mark.parametrize(("n", "m"), [(1, 4), (2, 4), (3, 4), (1, 2)])
def test_the_magnitude_prior_keeps_the_largest_weights(job, n, m):
    job.set({"model.path": MODELS / "gpt2", "schedule.steps": 0})
    run = job.train("maskllm.prior=Magnitude", f"maskllm.n={n}", f"maskllm.m={m}")
    assert_masked(run.export, MODELS / "gpt2", n, m)
    dense = linear_weights(MODELS / "gpt2")
    assert_identical(exported_masks(run), {k: keep_largest(abs(w), n, m) for k, w in dense.items()})
    assert list(run.log()["valid/step"]) == [0]
    assert not run.log()["train/step"].size


@pytest.mark.parametrize("prior", CALIBRATED)
@pytest.mark.parametrize(("order", "n", "m"), [("dense", 2, 4), ("pruned", 4, 8), ("pruned", 1, 6)])
def test_a_calibrated_prior_follows_its_definition(tmp_path, wide, prior, order, n, m):
    job = pruning_job(tmp_path, wide)
    job.set({"maskllm.prior": prior, "maskllm.calibration_order": order})
    run = job.train(f"maskllm.n={n}", f"maskllm.m={m}")
    masks, pruned = prune(wide, prior, order, n, m)
    assert share_of_equal_groups(exported_masks(run), masks, m) >= 0.999
    if prior == "sparsegpt_update":
        assert_agree(linear_weights(run.export), pruned)
    else:
        assert_masked(run.export, wide, n, m)


@pytest.mark.parametrize(
    ("prior", "order"), list(zip(CALIBRATED, ["pruned", "dense", "pruned"], strict=True))
)
def test_each_prior_has_the_order_of_its_paper_and_ignores_dead_inputs(tmp_path, prior, order):
    model = copy_model("gpt2", tmp_path / "model")
    tensors = read_tensors(model)
    for part in ("weight", "bias"):
        tensors[f"transformer.h.0.ln_2.{part}"][[2, 9]] = 0
    save_file(tensors, model / "model.safetensors")
    run = pruning_job(tmp_path, model).train(f"maskllm.prior={prior}")
    assert_identical(exported_masks(run), prune(model, prior, order)[0])
    assert not exported_masks(run)["transformer.h.0.mlp.c_fc.weight"][:, [2, 9]].any()


def test_excluded_layers_stay_dense_and_feed_the_rest(tmp_path):
    dense = [name for name in linear_weights(MODELS / "gpt2") if ".0." in name or "c_fc" in name]
    job = pruning_job(tmp_path, MODELS / "gpt2")
    run = job.train("maskllm.exclude=h.0,MLP.*_fc")
    assert_masked(run.export, MODELS / "gpt2", dense_layers=dense)
    expected, _ = prune(MODELS / "gpt2", "sparsegpt", "dense", dense_layers=dense)
    assert_identical(exported_masks(run), expected)


@pytest.mark.parametrize("prior", CALIBRATED)
def test_ranks_threads_and_streams_change_no_bit(tmp_path, wide, prior):
    job = pruning_job(tmp_path, wide)
    job.set({"maskllm.prior": prior})
    alone = job.train(env={"OMP_NUM_THREADS": 2})
    for ranks, device in [(2, "late"), (3, "early"), (5, "")]:
        env = {"LLMTRAIN_TEST_DEVICE": device} if device else {}
        run = job.train(ranks=ranks, into=f"on-{ranks}", env=env)
        assert_identical(exported_masks(run), exported_masks(alone))
        if not device:  # a rehearsal tiles attention as a GPU does
            assert_identical(read_tensors(run.export), read_tensors(alone.export))


@pytest.mark.parametrize("prior", ["sparsegpt", "sparsegpt_update"])
def test_learning_starts_from_the_mask_alone(tmp_path, wide, prior):
    job = pruning_job(tmp_path, wide)
    job.set({"maskllm.prior": prior})
    one_shot_masks = exported_masks(job.train(into="one-shot"))
    job.set({"schedule.steps": 1, "maskllm.graded": False, "maskllm.prior_strength": 100})
    start = job.train("run.stop_at=0", status=STOPPED)
    assert_identical(read_masks(start.path / "prior.h5"), one_shot_masks)
    gates = start.arrays("value")["blocks.1.mlp_out.weight.gates"]
    favourites = candidates(2)[gates.argmax(axis=1)].reshape(len(gates), -1)
    assert (favourites == one_shot_masks["model.layers.1.mlp.down_proj.weight"]).all()
    assert_masked(job.train().export, wide)


def test_graded_gates_are_the_scores_of_their_slots_over_the_rows_mean(job):
    job.set({"maskllm.prior": "magnitude", "maskllm.prior_strength": 2})
    start = job.train("run.stop_at=0", ranks=2, status=STOPPED).arrays("value")
    scores = abs(linear_weights(MODELS / "llama")["model.layers.0.self_attn.o_proj.weight"])
    merits = (scores / scores.mean(axis=1, keepdims=True)).reshape(len(scores), -1, 4)
    expected = 2 * 0.01 * (np.einsum("rgs,ks->rkg", merits, candidates(2)) - 1)
    np.testing.assert_allclose(start["blocks.0.attention_out.weight.gates"], expected, atol=1e-7)


def test_eval_and_export_take_a_pruned_checkpoint_under_the_plain_deck(job):
    run = job.train("schedule.steps=0", "maskllm.prior=sparsegpt_update", "maskllm.n=3")
    exported = read_tensors(run.export)
    assert job.call("eval").figures()["loss"] == pytest.approx(run.log()["valid/loss"][0], 1e-6)
    assert_identical(read_tensors(job.call("export").export), exported)


def test_a_run_of_no_updates_begins_anew_under_an_allowed_change(job):
    job.train("schedule.steps=0")
    job.set({"run.allow_change": "schedule.steps"})
    stopped = job.train("run.stop_at=0", status=STOPPED)
    assert [path.name for path in stopped.path.glob("export*")] == ["export-step-000000"]
    extended = job.train()
    assert_identical(extended.state(), job.train(into="fresh").state())


def test_a_singular_hessian_is_named_and_damping_mends_it(job):
    job.set({"schedule.steps": 0, "maskllm.calibration_rows": 1})
    run = job.train("maskllm.damping=0", ranks=2, status=REFUSED)
    assert_one_message(run, "layers.0.self_attn.q_proj", "is singular", "maskllm.damping")
    assert_masked(job.train().export, MODELS / "llama")
