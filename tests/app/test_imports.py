"""Every family's files are read in all their forms, and written back in the published one."""

import numpy as np
import pytest
from harness import (
    FAMILIES,
    MODELS,
    as_stored,
    assert_identical,
    copy_model,
    read_config,
    read_tensors,
    read_types,
    tiny_job,
    valid_ids,
)
from safetensors.numpy import save_file

from masks import assert_masked, exported_masks, linear_weights
from reference import Model


def converting_job(folder, model, recipe="pretrain"):
    """It exports its model without ever running it."""
    job = tiny_job(folder, recipe)
    job.set({"model.path": model, "schedule.steps": 0})
    job.set({"data.valid_files": None, "data.split": [1, 0, 0]})
    return job


def with_tensors(folder, family, tensors, **changed_fields):
    model = copy_model(family, folder / "model", **changed_fields)
    save_file(tensors, model / "model.safetensors")
    return model


def bigcode_with_all_heads(folder):
    tensors, random = read_tensors(MODELS / "gpt_bigcode"), np.random.default_rng(0)
    for name in filter(lambda name: "c_attn" in name, tensors):
        tensors[name] = 0.2 * random.standard_normal((60, *tensors[name].shape[1:]), np.float32)
    return with_tensors(folder, "gpt_bigcode", tensors, multi_query=False)


def with_fused_experts(tensors):
    tensors = dict(tensors)
    for layer in range(2):
        old, new = f"model.layers.{layer}.block_sparse_moe", f"model.layers.{layer}.mlp"
        gate, up, down = (
            np.stack([tensors.pop(f"{old}.experts.{e}.{name}.weight") for e in range(4)])
            for name in ("w1", "w3", "w2")
        )
        tensors[f"{new}.gate.weight"] = tensors.pop(f"{old}.gate.weight")
        tensors[f"{new}.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{new}.experts.down_proj"] = down
    return tensors


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export_returns_the_same_tensors(tmp_path, family, ranks):
    base = MODELS / family
    run = converting_job(tmp_path, base).train(ranks=ranks)
    assert_identical(read_tensors(run.export), read_tensors(base))
    assert read_types(run.export) == read_types(base)
    assert_identical(as_stored(run.arrays("value"), read_config(base)), read_tensors(base))

    config = read_config(run.export)
    assert "rope_parameters" not in config
    assert config["architectures"] == read_config(base)["architectures"]
    np.testing.assert_array_equal(*(Model.load(x).logits(range(20)) for x in (run.export, base)))


def test_ranks_may_cut_through_an_interleaved_head(tmp_path):
    model = bigcode_with_all_heads(tmp_path)
    job = converting_job(tmp_path, model)
    job.set({"data.valid_files": "valid.jsonl", "data.split": None})
    run = job.train(ranks=5)
    assert_identical(read_tensors(run.export), read_tensors(model))
    assert_identical(as_stored(run.arrays("value"), read_config(model)), read_tensors(model))
    loss = Model.load(model).loss(valid_ids(job), 16)
    assert run.log()["valid/loss"][-1] == pytest.approx(loss, rel=1e-5)


def test_fused_experts_are_exported_in_the_published_form(tmp_path):
    tensors = read_tensors(MODELS / "mixtral")
    model = with_tensors(tmp_path, "mixtral", with_fused_experts(tensors))
    assert_identical(read_tensors(converting_job(tmp_path, model).train(ranks=3).export), tensors)


def test_fused_experts_of_another_number_are_refused(tmp_path):
    tensors = with_fused_experts(read_tensors(MODELS / "mixtral"))
    name = "model.layers.1.mlp.experts.down_proj"
    model = with_tensors(tmp_path, "mixtral", tensors | {name: tensors[name][:3]})
    converting_job(tmp_path, model).refused(naming=[name, "[3, 20, 12]", "[4, 20, 12]"])


@pytest.mark.parametrize(
    ("family", "renamed", "buffers"),
    [
        (
            "gpt_neox",
            ("embed_out", "lm_head"),
            [
                f"gpt_neox.layers.0.attention.{name}"
                for name in ("bias", "masked_bias", "rotary_emb.inv_freq")
            ],
        ),
        ("gpt_bigcode", ("", ""), ["transformer.bias"]),
        ("gpt_bigcode", ("transformer.", ""), ["bias"]),
    ],
)
def test_other_names_and_old_buffers_are_read(tmp_path, family, renamed, buffers):
    tensors = read_tensors(MODELS / family)
    stored = {name.replace(*renamed): values for name, values in tensors.items()}
    model = with_tensors(tmp_path, family, stored | dict.fromkeys(buffers, np.ones(3, bool)))
    assert_identical(read_tensors(converting_job(tmp_path, model).train().export), tensors)


def test_neox_exports_its_own_rotary_keys(tmp_path):
    # Transformers 4 would let these two override the others.
    stale = {"rope_theta": 7, "partial_rotary_factor": 1}
    model = copy_model("gpt_neox", tmp_path / "model", **stale)
    config = read_config(converting_job(tmp_path, model).train().export)
    assert (config["rotary_emb_base"], config["rotary_pct"]) == (300, 0.75)
    assert stale.keys().isdisjoint(config)


@pytest.mark.parametrize("family", ["gpt_neox", "mixtral"])
def test_mask_files_keep_the_rows_of_the_stored_tensors(tmp_path, family):
    job = converting_job(tmp_path, MODELS / family, "maskllm")
    run = job.train("maskllm.prior=magnitude", "maskllm.export_npz=T", ranks=2)
    assert_masked(run.export, MODELS / family)
    masks = exported_masks(run)
    for name, weights in linear_weights(MODELS / family).items():
        groups = np.abs(weights).reshape(-1, 4)
        kept = np.sort(groups[masks[name].reshape(-1, 4)].reshape(-1, 2))
        np.testing.assert_array_equal(kept, np.sort(groups)[:, 2:])
    with np.load(run.export / "mask_compressed.npz") as arrays:
        assert_identical(dict(arrays), {f"{k}.mask": np.packbits(x) for k, x in masks.items()})
    for file in ("mask.h5", "mask_compressed.npz"):
        again = job.train(f"maskllm.prior={run.export / file}", into=f"from {file}", ranks=2)
        assert_identical(read_tensors(again.export), read_tensors(run.export))


def test_rows_may_be_longer_than_the_positions_of_a_rotary_model(job):
    loss = Model.load(MODELS / "llama").loss(valid_ids(job), 140)
    assert job.call("eval", "data.seq_len=140").figures()["loss"] == pytest.approx(loss, rel=1e-5)
    job.refused(f"data.seq_len={2**24 + 1}", naming=["data.seq_len", "at most 2^24"])
