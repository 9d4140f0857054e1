"""Without model.path, size keys describe the model."""

import json
import shutil

import numpy as np
import pytest
from harness import (
    FAMILIES,
    MODELS,
    STOPPED,
    TOKENIZERS,
    assert_same_run,
    read_config,
    read_tensors,
    tiny_job,
    valid_ids,
)

from reference import Model

SMALL = {"model.vocabulary": 53, "model.width": 32, "model.layers": 2, "model.heads": 4}
NO_SIZES = dict.fromkeys(SMALL)
UNSCORED = {"schedule.steps": 0, "data.valid_files": None, "data.split": [1, 0, 0]}


@pytest.fixture
def job(tmp_path):
    job = tiny_job(tmp_path, "pretrain")
    job.set({"model.path": None} | SMALL)
    return job


def model_keys(**values):
    return {f"model.{name}": value for name, value in values.items()}


# For each key: its value, and the entry of config.json that it becomes.
SETTINGS = {
    "gpt2": {
        "vocabulary": (59, "vocab_size"),
        "width": (24, "n_embd"),
        "layers": (3, "n_layer"),
        "heads": (2, "n_head"),
        "mlp_width": (28, "n_inner"),
        "positions": (19, "n_positions"),
        "activation": ("gelu", "activation_function"),
        "tied_head": (False, "tie_word_embeddings"),
        "norm_epsilon": (0.01, "layer_norm_epsilon"),
    },
    "gpt_bigcode": {"key_heads": (4, "num_key_value_heads")},
    "gpt_neox": {
        "activation": ("relu2", "hidden_act"),
        "rotary_base": (30, "rotary_emb_base"),
        "rotary_fraction": (0.5, "rotary_pct"),
        "parallel_residual": (False, "use_parallel_residual"),
        "attention_bias": (False, "attention_bias"),
        "tied_head": (True, "tie_word_embeddings"),
    },
    "llama": {
        "key_heads": (2, "num_key_value_heads"),
        "head_size": (6, "head_dim"),
        "attention_bias": (True, "attention_bias"),
        "mlp_bias": (True, "mlp_bias"),
        "rotary_base": (30, "rope_theta"),
    },
    "mistral": {"window": (5, "sliding_window"), "norm_epsilon": (0.01, "rms_norm_eps")},
    "qwen2": {"window": (5, "sliding_window"), "positions": (12, "max_position_embeddings")},
    "qwen3": {"key_heads": (1, "num_key_value_heads"), "mlp_width": (20, "intermediate_size")},
    "mixtral": {
        "experts": (5, "num_local_experts"),
        "experts_per_token": (3, "num_experts_per_tok"),
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_key_shapes_the_model_and_its_export(job, family):
    settings = SETTINGS[family] | {"initial_deviation": (0.2, "initializer_range")}
    job.set(model_keys(family=family, **{key: value for key, (value, _) in settings.items()}))
    run = job.train("schedule.steps=2")
    config = read_config(run.export)
    assert config["model_type"] == family
    assert {entry: value for value, entry in settings.values()}.items() <= config.items()
    loss = Model.load(run.export).loss(valid_ids(job), 16)
    assert run.log()["valid/loss"][-1] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("gpt_bigcode", {}, {"multi_query": True, "n_inner": 128, "eos_token_id": None}),
        ("gpt_bigcode", {"key_heads": 4}, {"multi_query": False}),
        ("mistral", {}, {"sliding_window": None, "intermediate_size": 96, "rms_norm_eps": 1e-5}),
        ("qwen2", {"window": 5}, {"use_sliding_window": True, "max_window_layers": 0}),
        ("qwen3", {}, {"use_sliding_window": False, "head_dim": 8, "num_key_value_heads": 4}),
        ("mixtral", {}, {"output_router_logits": True, "num_local_experts": 8, "rope_theta": 1e6}),
    ],
)
def test_the_configuration_spells_out_what_follows_from_the_keys(job, family, keys, expected):
    job.set(UNSCORED | model_keys(family=family, **keys))
    assert expected.items() <= read_config(job.train().export).items()


@pytest.mark.parametrize(
    ("keys", "lines"),
    [
        ({"layers": 12}, ["gpt_neox, 12 layers of width 768, 162,519,552", "vocabulary = 50432"]),
        ({"family": "gpt2"}, ["125,360,640 parameters", "positions = 2048", "mlp_width = 3072"]),
        ({"family": "llama", "width": 4096, "heads": 32}, ["mlp_width = 11008"]),
    ],
)
def test_defaults(job, keys, lines):
    job.set(NO_SIZES | model_keys(**keys))
    printed = job.call("check", "--gpu-gib", "80").stdout
    for line in [*lines, "init = 'random'"]:
        assert line in printed


@pytest.mark.parametrize("family", ["gpt2", "gpt_bigcode", "gpt_neox", "qwen3", "mixtral"])
def test_first_weights_are_normal_with_the_specified_deviation(job, family):
    job.set(UNSCORED | model_keys(family=family, width=128, layers=3, initial_deviation=0.05))
    tensors, samples = read_tensors(job.train().export), []
    for name, values in tensors.items():
        if values.ndim == 1:
            assert (values == (0 if name.endswith(".bias") else 1)).all(), name
            continue
        deviation = 0.05 / np.sqrt(2 * 3) if ".c_proj." in name else 0.05
        normal = values.ravel().astype(np.float64) / deviation
        # Five standard errors, here and below.
        assert abs(normal.mean()) < 5 / np.sqrt(normal.size), name
        assert abs(normal.var() - 1) < 5 * np.sqrt(2 / normal.size), name
        samples.append(normal)
    pooled = np.concatenate(samples)
    assert abs((pooled**4).mean() - 3) < 5 * np.sqrt(96 / pooled.size)  # so no tail is cut off
    correlations = np.corrcoef([sample[:1024] for sample in samples])
    assert np.abs(np.triu(correlations, 1)).max() < 5 / np.sqrt(1024)


def test_the_first_loss_is_that_of_guessing(job):
    assert job.train().log()["train/loss"][0] == pytest.approx(np.log(53), abs=0.05)


@pytest.mark.parametrize(
    ("name", "start", "end"), [("byte-level", None, "<|endoftext|>"), ("sentencepiece", 1, "</s>")]
)
def test_the_tokenizer_gives_the_vocabulary_and_the_special_tokens(job, name, start, end):
    (job.folder / "text.txt").write_text("The naïve fox jumps over the lazy dog.\n" * 40)
    job.set({"data.files": "text.txt", "data.valid_files": None})
    job.set(model_keys(tokenizer=TOKENIZERS / name, vocabulary=None))
    job.refused("model.vocabulary=300", naming=["model.vocabulary = 300", "the tokenizer has"])
    export = job.train().export
    tokenizer, config = json.loads((export / "tokenizer.json").read_text()), read_config(export)
    ids = tokenizer["model"]["vocab"] | {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
    assert config["vocab_size"] == (max(ids.values()) // 64 + 1) * 64
    assert (config["bos_token_id"], config["eos_token_id"]) == (start, ids[end])


def test_the_end_token_may_be_named_only_by_the_tokenizers_model(job):
    folder = shutil.copytree(TOKENIZERS / "byte-level", job.folder / "other")
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "config.json").write_text('{"eos_token_id": 7}')
    job.set(UNSCORED | {"model.vocabulary": None, "model.tokenizer": folder})
    assert read_config(job.train().export)["eos_token_id"] == 7


def test_nothing_is_taken_from_the_working_folder(job):
    for name in ("tokenizer.json", "generation_config.json"):
        (job.folder / name).write_text("{}")
    exported = {file.name for file in job.train().export.iterdir()}
    assert exported == {"config.json", "llmtrain.json", "model.safetensors"}
    (job.folder / "text.txt").write_text("words")
    job.refused("data.files=text.txt", command="check", naming=["set model.tokenizer"])


def test_the_effective_deck_continues_the_run_and_other_sizes_do_not(job):
    job.set({"model.family": "qwen2"})
    halfway = job.train("run.stop_at=3", status=STOPPED)
    job.refused("model.rotary_base=50", naming=["model.rotary_base is now 50"])
    job.refused("model.rotary_base=50", command="eval", naming=["the content of model.path"])
    assert_same_run(job.train(deck=halfway.path / "deck.in"), job.train(into="straight"))


@pytest.mark.parametrize(
    ("keys", "blamed", "reason"),
    [
        ({"path": MODELS / "llama"}, "vocabulary", "model.path has its own sizes"),
        ({"init": "pretrained"}, "init", "has no weights"),
        ({"family": "llama_v2"}, "family", "'llama'"),
        ({"experts": 4}, "experts", "gpt_neox has no such option"),
        ({"family": "llama", "rotary_fraction": 0.5}, "rotary_fraction", "one of gpt_neox"),
        ({"heads": 5}, "heads", "divide the width, 32"),
        ({"layers": 5000}, "layers", "the limit is 4096"),
        ({"rotary_fraction": 0.1}, "rotary_fraction", "rotates none"),
        ({"family": "llama", "key_heads": 3}, "key_heads", "do not divide the 4"),
        ({"family": "llama", "head_size": 7}, "head_size", "even"),
        ({"family": "gpt_bigcode", "key_heads": 2}, "key_heads", "1, or one for each"),
        ({"family": "mixtral", "experts_per_token": 9}, "experts_per_token", "1 to 8"),
        ({"family": "mixtral", "experts": 20000}, "experts", "the limit is 32768"),
    ],
)
def test_a_bad_size_is_refused_with_its_line(job, keys, blamed, reason):
    job.set(model_keys(**keys))
    key = f"model.{blamed}"
    job.refused(command="check", naming=[job.place(key), key, reason])


def test_a_deck_needs_a_path_or_a_size(job):
    job.set(NO_SIZES | {"model.init": "random"})
    job.refused(naming=["job.in", "set model.path", "model.width"])
