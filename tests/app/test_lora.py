"""LoRA against the NumPy reference, into whose weights the tests merge the exported adapter."""

import json
import re
import shutil

import numpy as np
import pytest
from harness import (
    EXPOSE_GRADIENT,
    FAMILIES,
    MODELS,
    ROOT,
    VOCABULARY,
    assert_agree,
    assert_identical,
    copy_model,
    describe_model,
    llmtrain,
    random_ids,
    read_config,
    read_tensors,
    read_types,
    tiny_job,
    valid_ids,
    write_ids,
    write_records,
)
from safetensors.numpy import save_file

from reference import Model

PREFIX = "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


@pytest.fixture
def job(tmp_path):
    return lora_job(tmp_path)


def lora_job(folder, family="llama"):
    job = tiny_job(folder, "lora", family)
    job.set({"schedule.lr": 0.02, "schedule.steps": 3})
    return job


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def merge(base, folder, adapter=None):
    """The model that an adapter describes, always with a head of its own."""
    config, settings = read_config(base), adapter_config(folder)
    tensors = {name: x.astype(np.float64) for name, x in read_tensors(base).items()}
    embedding = next(name for name in tensors if re.search("wte|embed_(in|tokens)", name))
    head = "embed_out.weight" if config["model_type"] == "gpt_neox" else "lm_head.weight"
    tensors.setdefault(head, tensors[embedding].copy())
    scale = settings["lora_alpha"] / settings["r"] ** (0.5 if settings["use_rslora"] else 1)
    adapter = adapter or read_tensors(folder)
    for key, values in adapter.items():
        name = key.removeprefix(PREFIX).replace(".base_layer", "")
        name = name.replace("lm_head", head.removesuffix(".weight"))
        if name.endswith("lora_A.weight"):
            term = scale * adapter[key.replace("lora_A", "lora_B")].astype(np.float64) @ values
            turned = settings["fan_in_fan_out"] and "lm_head" not in key
            tensors[name.replace("lora_A.", "")] += term.T if turned else term
        elif name.endswith("lora_embedding_A"):
            tensors[embedding] += scale * (adapter[key[:-1] + "B"].astype(np.float64) @ values).T
        elif name.endswith(TOKEN_ROWS):
            ids = settings["trainable_token_indices"][key[len(PREFIX) : -len(TOKEN_ROWS)]]
            tensors[name.replace(TOKEN_ROWS, ".weight")][ids] = values
            if config["tie_word_embeddings"]:
                tensors[head][ids] = values
        elif "lora_" not in name:
            assert name in tensors
            tensors[name] = values
    return Model(config | {"tie_word_embeddings": False}, tensors)


def assert_exports_have_the_validated_loss(job, run):
    model, loss = merge(job.settings["model.path"], run.export), run.log()["valid/loss"][-1]
    assert model.loss(valid_ids(job), 16) == pytest.approx(loss, rel=1e-5)
    merged = read_tensors(run.model)
    assert read_config(run.model)["tie_word_embeddings"] == (merged.keys() != model.tensors.keys())
    if "F32" in read_types(run.model).values():
        assert Model.load(run.model).loss(valid_ids(job), 16) == pytest.approx(loss, rel=1e-5)
    half_a_step = {"F32": 1e-6, "F16": 2**-11, "BF16": 2**-8}
    for name, kind in read_types(run.model).items():
        np.testing.assert_allclose(merged[name], model.tensors[name], half_a_step[kind], 1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_adapter_and_the_merged_model_are_what_was_validated(tmp_path, family):
    job = lora_job(tmp_path, family)
    run = job.train("lora.rslora=T", ranks=2)
    assert_exports_have_the_validated_loss(job, run)
    base_loss = Model.load(MODELS / family).loss(valid_ids(job), 16)
    assert run.log()["valid/loss"][-1] != pytest.approx(base_loss, rel=1e-3)
    printed = re.search(r"^  base +(\S+)$", run.stdout, re.MULTILINE)[1]
    assert float(printed) == pytest.approx(np.exp(base_loss), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "keys", "stays_tied"),
    [
        ("gpt2", "lora.targets=wte", False),
        ("gpt2", "lora.targets=lm_head", False),
        ("gpt2", "lora.targets=wte,lm_head,c_fc lora.bias=all", False),
        ("gpt2", "lora.tokens=7,3", True),
        ("gpt2", "lora.full=lm_head,wpe,h.1.mlp.c_fc", True),
        ("gpt_neox", "lora.targets=embed_in,lm_head,query_key_value lora.bias=lora_only", False),
        ("gpt_neox", "lora.tokens=7,3 lora.full=final_layer_norm", False),
    ],
)
def test_tables_are_exported_as_they_were_trained_and_come_back(tmp_path, family, keys, stays_tied):
    job = lora_job(tmp_path, family)
    run = job.train(*keys.split())
    assert read_config(run.model)["tie_word_embeddings"] == stays_tied
    assert_exports_have_the_validated_loss(job, run)
    job.set({"lora.rank": None, "lora.adapter": run.export, "schedule.steps": 0})
    again = job.train(into="again", ranks=2)
    assert adapter_config(again.export) == adapter_config(run.export)
    assert_agree(read_tensors(again.export), read_tensors(run.export), 1e-6)


def test_the_gradient_is_the_slope_of_the_reference(job):
    ids = random_ids(17)
    write_ids(job.folder / "train.jsonl", ids)
    job.set({"schedule.global_batch": 1, "checkpoint.keep_every": 1})
    job.set({"lora.targets": ["all-linear", "embed_tokens", "lm_head"]})
    gradients = job.train(*EXPOSE_GRADIENT).arrays("mean", 3)
    folder = job.call("export", *EXPOSE_GRADIENT, "checkpoint.step=2").export
    adapter = {name: x.astype(np.float64) for name, x in read_tensors(folder).items()}
    assert len(gradients) == len(adapter) == 2 * (2 * 7 + 2)
    for name, gradient in gradients.items():
        module, factor = name.rsplit(".", 1)
        key = f"{PREFIX}{module}.lora_{'A' if factor == 'down' else 'B'}.weight"
        if "embed" in module:
            key = f"{PREFIX}{module}.lora_embedding_{'B' if factor == 'down' else 'A'}"
        size = np.linalg.norm(gradient)
        step = 1e-5 * (gradient.T if "embed" in module else gradient) / size
        above, below = (
            merge(MODELS / "llama", folder, adapter | {key: adapter[key] + x}).loss(ids, 16)
            for x in (step, -step)
        )
        assert (above - below) / 2e-5 == pytest.approx(size, rel=1e-4), name


def test_adapters_start_as_pefts_do_and_add_nothing(job):
    run = job.train("schedule.steps=0", "lora.rank=64", "lora.targets=all-linear,embed_tokens")
    base = read_tensors(MODELS / "llama")
    base.setdefault("lm_head.weight", base["model.embed_tokens.weight"])
    assert_identical(read_tensors(run.model), base)
    for name, values in read_tensors(run.export).items():
        if name.endswith("lora_A.weight"):
            bound = values.shape[1] ** -0.5
            assert 0.95 * bound < -values.min() <= bound
            assert values.std() == pytest.approx(bound / 3**0.5, rel=0.1)
        elif name.endswith("lora_embedding_B"):
            assert values.std() == pytest.approx(1, rel=0.1)
        else:
            assert not values.any()


def test_only_what_is_chosen_is_trained_counted_and_saved(tmp_path):
    job = lora_job(tmp_path, "qwen2")
    run = job.train(
        "lora.targets=layers.1.self_attn.v_proj", "lora.bias=lora_only", "lora.full=norm"
    )
    module = "model.layers.1.self_attn.v_proj"
    base, merged = read_tensors(MODELS / "qwen2"), read_tensors(run.model)
    changed = {name for name in base if not np.array_equal(base[name], merged[name])}
    assert changed == {f"{module}.weight", f"{module}.bias", "model.norm.weight"}
    saved = {f"{module}.down", f"{module}.up", "blocks.1.qkv.bias", "final_norm.gain"}
    assert run.arrays("value").keys() == saved
    trained = sum(x.size for x in read_tensors(run.export).values())
    frozen = sum(x.size for name, x in base.items() if name not in changed - {f"{module}.weight"})
    assert f"{trained:,} trainable and {frozen:,} frozen" in run.stdout
    assert_exports_have_the_validated_loss(job, run)


@pytest.mark.parametrize("spare_rows", [0, 9])
def test_new_tokens_start_at_the_mean_and_are_read_learnt_and_exported(job, spare_rows):
    sizes = {"tokenizer": "byte-level", "tie_word_embeddings": False}
    described = describe_model(job.folder / "described", **sizes, vocab_size=420 + spare_rows)
    base = job.train(
        f"model.path={described}", "model.init=random", "schedule.steps=0", into="base"
    )
    write_records(job.folder / "text.jsonl", [{"text": "<call></call>" * 40}])
    job.set({"model.path": base.model, "model.new_tokens": ["<call>", "</call>"]})
    job.set({"data.files": "text.jsonl", "data.valid_files": "text.jsonl"})
    start, run = job.train("schedule.steps=0", into="start"), job.train(ranks=2)

    added = json.loads((run.export / "tokenizer.json").read_text())["added_tokens"][-2:]
    assert [token["content"] for token in added] == ["<call>", "</call>"]
    first = 420
    assert [token["id"] for token in added] == [first, first + 1]
    assert read_config(run.model)["vocab_size"] == first + max(2, spare_rows)
    assert int(re.search(r"over (\d+) training tokens", run.stdout)[1]) in (81, 82)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, begun, ended = (read_tensors(each.model)[name] for each in (base, start, run))
        np.testing.assert_allclose(begun[first : first + 2] - old[:first].mean(0), 0, atol=1e-8)
        assert np.flatnonzero((begun != ended).any(1)).tolist() == [first, first + 1]
    job.set({"model.path": run.model, "model.new_tokens": None})
    loss = job.call("eval", into="elsewhere").figures()["loss"]
    assert loss == pytest.approx(run.log()["valid/loss"][-1], rel=1e-5)
    job.refused("model.new_tokens='<call>'", into="again", naming=["has '<call>' already"])


def test_on_a_sparse_base_the_merged_model_is_sparse_and_has_the_validated_loss(tmp_path):
    base = tiny_job(tmp_path, "maskllm", "gpt2").train("schedule.steps=0", into="sparse").export
    job = lora_job(tmp_path)
    job.set({"model.path": base, "lora.merge": None, "lora.full": "h.0.mlp.c_fc"})
    run = job.train()
    assert "the adapter alone does not" in run.stdout
    before, after = read_tensors(base), read_tensors(run.model)
    for name in filter(re.compile(r"\.c_\w+\.weight").search, before):
        assert np.array_equal(after[name] == 0, before[name] == 0)
        assert not np.array_equal(after[name], before[name])
    loss = run.log()["valid/loss"][-1]
    assert Model.load(run.model).loss(valid_ids(job), 16) == pytest.approx(loss, rel=1e-5)
    assert merge(base, run.export).loss(valid_ids(job), 16) != pytest.approx(loss, rel=1e-4)
    job.refused("lora.dropout=0.1", command="check", naming=["lora.dropout", "N:M"])
    job.refused("run.precision=fp8", command="check", naming=["run.precision", "N:M"])


def pooled_metrics(model, examples):
    predicted = np.concatenate([model.logits(ids[:-1]).argmax(-1)[2:] for ids in examples])
    wanted = np.concatenate([ids[3:] for ids in examples])
    labels, predictions, hits = (
        np.bincount(ids, minlength=VOCABULARY)[np.unique(wanted)]
        for ids in (wanted, predicted, wanted[wanted == predicted])
    )
    precisions = np.where(predictions > 0, hits / np.maximum(predictions, 1), 1)
    return {
        "accuracy": np.mean(wanted == predicted),
        "precision": np.average(precisions, weights=labels),
        "recall": np.average(hits / labels, weights=labels),
        "f1": np.average(2 * hits / (labels + predictions), weights=labels),
    }


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, "tensor=1"), (3, "tensor=1"), (4, "tensor=2"), (4, "pipeline=2")]
)
def test_metrics_are_pooled_over_the_trained_tokens(tmp_path, ranks, layout):
    job, base = lora_job(tmp_path, "gpt2"), Model.load(MODELS / "gpt2")
    examples = [random_ids(length, seed=length) for length in range(10, 17)]  # a row each
    for ids in examples:
        for i in range(3, len(ids), 2):
            ids[i] = base.logits(ids[:i])[-1].argmax()
    records = [{"input_ids": x.tolist(), "labels": [-100] * 3 + x[3:].tolist()} for x in examples]
    write_records(tmp_path / "train.jsonl", records)
    job.set({"data.packing": None, "data.valid_files": "train.jsonl", "schedule.steps": 1})
    run = job.train(
        "schedule.global_batch=7", "schedule.micro_batch=2", f"parallel.{layout}", ranks=ranks
    )
    for group, model in [("train", base), ("valid", merge(MODELS / "gpt2", run.export))]:
        for name, value in pooled_metrics(model, examples).items():
            assert 0 < value < 1
            assert run.log()[f"{group}/{name}"].tolist() == pytest.approx([value]), name


def test_a_deck_of_recipe_model_and_data_takes_two_epochs_and_repeats(job):
    records = [{"input_ids": random_ids(60, seed).tolist()} for seed in range(17)]
    write_records(job.folder / "train.jsonl", records)
    job.settings = {"run.device": "cpu"}
    job.set({"run.recipe": "lora", "model.path": MODELS / "gpt2", "data.files": "train.jsonl"})
    run = job.train()
    assert run.printed_steps() == [1, 2, 3, 4]
    assert run.model == run.export
    assert_identical(job.train(deck=run.path / "deck.in", into="again").state(), run.state())
    assert job.call("export", "lora.merge=T").model.name == "merged"


def test_the_llama_deck_has_the_scripts_adapters_and_rates():
    shape = ["model.path=inputs/shapes/llama-3-8b.json", "model.init=random", "schedule.steps=5000"]
    mock = [
        "data.mock=T",
        "data.files=",
        "data.split=",
        "data.overlong=drop_few",
        "schedule.epochs=",
    ]
    run = llmtrain("check", ROOT / "inputs/lora-llama3-8b.in", *shape, *mock, "--gpu-gib", 80)
    assert "first 1.000e-05, peak 2.000e-04, last 1.008e-05" in run.stdout
    assert f"trained state {4 * 13_631_488 / 2**20:.2f} MiB" in run.stdout


@pytest.mark.parametrize(
    ("family", "keys", "naming"),
    [
        (
            "llama",
            "lora.targets=q_proj,proj",
            ["'proj' matches no module", "down_proj, embed_tokens"],
        ),
        ("llama", "lora.targets=norm", ["'norm' matches no module"]),
        ("llama", "lora.targets=o_proj lora.full=o_proj", ["in lora.targets too"]),
        ("llama", "lora.full=q_proj", ["k_proj are one matrix"]),
        ("llama", "lora.tokens=53", ["outside the vocabulary of 53"]),
        ("llama", "lora.tokens=5,5", ["listed twice"]),
        (
            "llama",
            "lora.tokens=5 lora.targets=embed_tokens",
            ["both an adapter and trained tokens"],
        ),
        ("llama", "lora.targets=lm_head lora.dropout=0.1", ["lora.dropout", "the head"]),
        ("llama", "lora.adapter=nowhere", ["no adapter_config.json"]),
        ("llama", "model.new_tokens=x", ["has no tokenizer"]),
        ("mistral", "lora.bias=all", ["no such bias"]),
        ("mixtral", "lora.dropout=0.1", ["lora.dropout", "experts"]),
        ("mixtral", "lora.targets=w1", ["w1 only with w3"]),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, family, keys, naming):
    lora_job(tmp_path, family).refused(*keys.split(), command="check", naming=naming)


def test_an_adapter_that_would_not_come_in_whole_is_refused(job):
    export = job.train("lora.targets=q_proj,v_proj", into="first").export
    folder = shutil.copytree(export, job.folder / "adapter")
    job.refused("model.path=adapter", command="check", naming=["a LoRA adapter", "merged/"])
    job.set({"lora.adapter": folder})

    def refused(*keys, naming):
        job.refused(*keys, command="check", naming=naming)

    refused("lora.alpha=1", naming=["lora.alpha", "says otherwise"])
    refused("lora.targets=q_proj", naming=["v_proj.lora_A.weight is no part"])
    refused("lora.targets=all-linear", naming=["k_proj.lora_A.weight is missing"])
    refused(f"model.path={MODELS / 'gpt2'}", naming=["adapts no module"])
    wider = copy_model("llama", job.folder / "wider", hidden_size=64)
    refused(f"model.path={wider}", "model.init=random", naming=["has shape"])
    features = {"use_dora": True, "init_lora_weights": "pissa", "rank_pattern": {"q_proj": 2}}
    for key, value in (features | {"r": "three", "peft_type": "IA3"}).items():
        (folder / "adapter_config.json").write_text(
            json.dumps(adapter_config(export) | {key: value})
        )
        refused(naming=["adapter_config.json", f'"{key}"'])
    shutil.copy(export / "adapter_config.json", folder)
    table = read_tensors(MODELS / "llama")["model.embed_tokens.weight"]
    table[9] += 1
    tensors = read_tensors(export) | {f"{PREFIX}model.embed_tokens.weight": table}
    save_file(tensors, folder / "adapter_model.safetensors")
    job.refused(naming=["row 9", "base model"])
