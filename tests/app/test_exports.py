"""An export is the model that the trainer scored, in the form of its base."""

import functools
import json

import numpy as np
import pytest
from harness import (
    FAMILIES,
    MODEL_RECIPES,
    MODELS,
    TOKENIZERS,
    as_stored,
    assert_identical,
    copy_model,
    describe_model,
    read_config,
    read_tensors,
    read_types,
    tiny_job,
    valid_ids,
)
from safetensors.numpy import save_file

from masks import assert_masked, read_masks
from reference import Model, candidates

ROUNDING = {"F32": 0, "F16": 2**-11, "BF16": 2**-8}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a job that has run, on three ranks, and its run."""

    @functools.cache
    def train(recipe, family):
        job = tiny_job(tmp_path_factory.mktemp(family), recipe, family)
        return job, job.train("schedule.lr=0.02", ranks=3)

    return train


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("recipe", MODEL_RECIPES)
def test_an_export_has_the_form_of_its_base(trained, recipe, family):
    base, export = MODELS / family, trained(recipe, family)[1].model
    assert read_types(export) == read_types(base)
    config, base_config = read_config(export), read_config(base)
    assert config["tie_word_embeddings"] == {"lm_head.weight", "embed_out.weight"}.isdisjoint(
        read_types(export)
    )
    assert config["torch_dtype"] == base_config.pop("dtype")
    base_config.pop("rope_parameters", None)  # spelled out for older readers, as the losses show
    assert base_config.items() <= config.items()
    name = "generation_config.json"
    assert (export / name).read_bytes() == (base / name).read_bytes()
    record = trained(recipe, family)[1].export / "llmtrain.json"
    assert json.loads(record.read_text()) == {"recipe": recipe, "step": 6}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_export_is_the_rounded_master_copy(trained, family):
    job, run = trained("pretrain", family)
    masters = as_stored(run.arrays("value"), read_config(MODELS / family))
    exported, base, types = (
        read_tensors(run.export),
        Model.load(MODELS / family),
        read_types(run.export),
    )
    assert exported.keys() == masters.keys()
    for name, values in masters.items():
        np.testing.assert_allclose(exported[name], values, rtol=ROUNDING[types[name]], atol=2**-25)
        assert (exported[name] != base.tensors[name]).any()
    loss = Model.load(run.export).replacing(masters).loss(valid_ids(job), 16)
    assert run.log()["valid/loss"][-1] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_masked_export_scores_as_in_the_trainer(trained, family):
    job, run = trained("maskllm", family)
    loss = Model.load(run.export).loss(valid_ids(job), 16)
    assert run.log()["valid/loss"][-1] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_masked_export_is_the_base_with_the_zeros_of_its_mask_file(trained, family):
    assert_masked(trained("maskllm", family)[1].export, MODELS / family)


@pytest.mark.parametrize("family", ["gpt_neox", "llama", "mixtral"])
def test_the_mask_is_the_largest_gate_of_each_group(trained, family):
    run = trained("maskllm", family)[1]
    chosen = {
        name.removesuffix(".gates"): candidates(2)[gates.argmax(axis=1)].reshape(len(gates), -1)
        for name, gates in run.arrays("value").items()
    }
    assert_identical(read_masks(run.export / "mask.h5"), as_stored(chosen, read_config(run.export)))


def test_the_closing_table_compares_dense_prior_and_learned(job):
    ids = np.array(valid_ids(job))
    job.set({"data.files": "valid.jsonl", "data.valid_files": None, "data.split": [3, 1, 1]})
    run, prior = job.train(), job.train("schedule.steps=0", into="prior")
    models = {
        "dense": MODELS / "llama",
        "sparsegpt prior": prior.export,
        "learned mask": run.export,
    }
    for name, model in models.items():
        (row,) = (line for line in run.stdout.splitlines() if line.startswith(f"  {name} "))
        expected = [np.exp(Model.load(model).loss(part, 16)) for part in (ids[90:120], ids[120:])]
        assert [float(word) for word in row.split()[-2:]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("recipe", MODEL_RECIPES)
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(each_job, is_tied):
    model = copy_model("gpt2", each_job.folder / "model")
    tensors = read_tensors(model)
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"] * (1 if is_tied else -1)
    save_file(tensors, model / "model.safetensors")
    run = each_job.train(f"model.path={model}")
    assert read_config(run.model)["tie_word_embeddings"] == is_tied
    assert ("lm_head.weight" not in read_types(run.model)) == is_tied
    loss = Model.load(run.model).loss(valid_ids(each_job), 16)
    assert run.log()["valid/loss"][-1] == pytest.approx(loss, rel=1e-5)


def test_weights_saved_without_the_head_and_with_old_buffers_load(job):
    model = copy_model("gpt2", job.folder / "model")
    tensors = {name.removeprefix("transformer."): x for name, x in read_tensors(model).items()}
    tensors["h.0.attn.bias"] = np.ones((1, 1, 96, 96), np.uint8)
    save_file(tensors, model / "model.safetensors")
    assert_masked(job.train(f"model.path={model}").export, MODELS / "gpt2")


@pytest.mark.parametrize("tokenizer", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("recipe", MODEL_RECIPES)
def test_an_export_carries_its_tokenizer_and_serves_as_a_model(each_job, tokenizer):
    model = describe_model(each_job.folder / "model", tokenizer=tokenizer)
    (model / "chat_template.jinja").write_text("{{ messages }}")
    (each_job.folder / "text.txt").write_text("The naïve fox jumps over the lazy dog.\n" * 40)
    each_job.set({"data.files": "text.txt", "data.valid_files": None})
    run = each_job.train(f"model.path={model}", "model.init=random")
    for file in [*(TOKENIZERS / tokenizer).iterdir(), model / "chat_template.jinja"]:
        assert (run.export / file.name).read_bytes() == file.read_bytes()
    again = each_job.call("eval", f"model.path={run.model}", into="elsewhere")
    assert again.figures()["loss"] == pytest.approx(run.log()["valid/loss"][-1], rel=1e-5)


def test_export_takes_any_checkpoint_and_keeps_the_earlier_export(each_job):
    run = each_job.train("checkpoint.keep_every=2")
    last = read_tensors(run.export)
    each_job.call("export", "checkpoint.step=2")
    assert json.loads((run.export / "llmtrain.json").read_text())["step"] == 2
    assert_identical(read_tensors(run.path / "export-step-000006"), last)
    each_job.call("export")
    assert_identical(read_tensors(run.export), last)
    assert (run.path / "export-step-000002").is_dir()
