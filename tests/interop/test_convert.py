"""scripts/convert.py, on files that PyTorch itself saves."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from harness import MODELS, ROOT, read_config, tiny_job, valid_ids
from safetensors.torch import load_file

import convert as script

WIDTH, HEADS, KEY_HEADS, MLP, VOCABULARY = 32, 4, 2, 48, 56
PARAMS = {"dim": WIDTH, "n_layers": 2, "n_heads": HEADS, "n_kv_heads": KEY_HEADS, "vocab_size": -1}
PARAMS |= {"norm_eps": 1e-5, "rope_theta": 100.0, "multiple_of": 16}


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Runs it in this process, since importing PyTorch takes seconds."""

    def run(source, *options, status=0):
        output = tmp_path / "out"
        before = set(tmp_path.rglob("*"))
        monkeypatch.setattr(sys, "argv", ["convert.py", *map(str, [source, output, *options])])
        assert script.main() == status
        if status == 0:
            return output
        assert set(tmp_path.rglob("*")) == before
        return capsys.readouterr().err

    return run


def tensors_in(model):
    return {k: v for file in model.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name


def loss_of(model, folder):
    return tiny_job(folder, "pretrain").call("eval", f"model.path={model}").figures()["loss"]


# Hugging Face


def pickled(folder, family, **options):
    folder.mkdir()
    shutil.copy(MODELS / family / "config.json", folder)
    tensors = tensors_in(MODELS / family)
    torch.save(tensors, folder / "pytorch_model.bin", **options)
    return tensors


def shard(folder, tensors):
    files = {name: f"pytorch_model-{1 + i % 2}-of-2.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin").unlink()
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


def test_a_pickle_with_shared_and_strided_tensors_gives_the_same_model(tmp_path, convert):
    tensors = pickled(tmp_path / "old", "gpt2")
    tensors = {name: t.T.contiguous().T if t.dim() == 2 else t for name, t in tensors.items()}
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"]
    file = tmp_path / "old/pytorch_model.bin"
    torch.save(tensors, file)
    (tmp_path / "old/merges.txt").write_text("a b\n")
    model = convert(file)
    assert_equal(tensors_in(model), tensors)
    assert (model / "merges.txt").read_text() == "a b\n"
    assert len({path.stat().st_mode for path in model.iterdir()}) == 1
    assert loss_of(model, tmp_path) == loss_of(MODELS / "gpt2", tmp_path)


@pytest.mark.parametrize("name", ["", "pytorch_model.bin", "pytorch_model-2-of-2.bin"])
def test_shards_become_shards(tmp_path, convert, name):
    tensors = pickled(tmp_path / "old", "llama")
    shard(tmp_path / "old", tensors)
    model = convert(tmp_path / "old" / name, "--shard-gb", 1e-5)
    assert len(list(model.glob("model-*-of-*.safetensors"))) > 1
    assert_equal(tensors_in(model), tensors)
    assert loss_of(model, tmp_path) == loss_of(MODELS / "llama", tmp_path)


def test_the_command_that_the_binary_prints_works(tmp_path):
    pickled(tmp_path / "old model", "gpt2")
    job = tiny_job(tmp_path, "pretrain")
    message = job.refused("model.path=old model", naming=["scripts/convert.py"]).stderr
    assert "old model" in message
    command = [sys.executable, ROOT / "scripts/convert.py", "old model", "new"]
    assert "model.path=new" in subprocess.check_output(command, cwd=tmp_path, text=True)
    job.train("model.path=new")


# Meta


def meta_weights():
    generator = torch.Generator().manual_seed(0)
    keys = WIDTH // HEADS * KEY_HEADS
    block = {"attention_norm": [WIDTH], "ffn_norm": [WIDTH]}
    block |= {f"attention.w{c}": [keys if c in "kv" else WIDTH, WIDTH] for c in "qkvo"}
    block |= {f"feed_forward.w{n}": [WIDTH, MLP] if n == 2 else [MLP, WIDTH] for n in (1, 2, 3)}
    shapes = {"tok_embeddings": [VOCABULARY, WIDTH], "norm": [WIDTH], "output": [VOCABULARY, WIDTH]}
    shapes |= {f"layers.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    return {
        f"{name}.weight": (0.3 * torch.randn(shape, generator=generator) + (len(shape) == 1)).half()
        for name, shape in shapes.items()
    }


def save_meta(folder, weights, parts, embedding_axis=0, **params):
    def piece(name, tensor, part):
        if tensor.dim() == 1:
            return tensor
        if name.endswith(("wk.weight", "wv.weight")) and parts > KEY_HEADS:
            return tensor.chunk(KEY_HEADS)[part * KEY_HEADS // parts].clone()
        axis = embedding_axis if "tok_" in name else int(name.endswith(("wo.weight", "w2.weight")))
        return tensor.chunk(parts, axis)[part].clone()

    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(PARAMS | params))
    for part in range(parts):
        pieces = {name: piece(name, tensor, part) for name, tensor in weights.items()}
        torch.save(pieces | {"rope.freqs": torch.ones(4)}, folder / f"consolidated.{part:02}.pth")
    return folder


def meta_losses(weights, ids):
    """Llama as Meta states it: neighbouring values of a head are one complex number."""
    w = {name.removesuffix(".weight"): tensor.double() for name, tensor in weights.items()}
    size, inputs = WIDTH // HEADS, torch.tensor(ids[:-1])
    angles = torch.arange(len(inputs))[:, None] * 100.0 ** (-torch.arange(0, size, 2) / size)

    def norm(x, name):
        return w[name] * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    def heads(x, name, rotate):
        y = (x @ w[name].T).unflatten(1, (-1, size)).transpose(0, 1).contiguous()
        if rotate:
            pairs = torch.view_as_complex(y.unflatten(2, (-1, 2)))
            y = torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(2)
        return y.repeat_interleave(HEADS // len(y), 0)

    x = w["tok_embeddings"][inputs]
    for layer in ("layers.0.", "layers.1."):
        u = norm(x, layer + "attention_norm")
        q, k, v = (heads(u, f"{layer}attention.w{c}", c != "v") for c in "qkv")
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + mixed.transpose(0, 1).flatten(1) @ w[layer + "attention.wo"].T
        u = norm(x, layer + "ffn_norm")
        gate, down, up = (w[f"{layer}feed_forward.w{n}"].T for n in (1, 2, 3))
        x = x + (torch.nn.functional.silu(u @ gate) * (u @ up)) @ down
    logits = norm(x, "norm") @ w["output"].T
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")


@pytest.mark.parametrize(("parts", "embedding_axis"), [(1, 0), (2, 0), (2, 1), (4, 0)])
def test_metas_parts_give_metas_loss(tmp_path, convert, parts, embedding_axis):
    weights = meta_weights()
    model = convert(save_meta(tmp_path / "meta", weights, parts, embedding_axis))
    ids = valid_ids(tiny_job(tmp_path, "pretrain"))
    losses = [meta_losses(weights, ids[at : at + 17]) for at in range(0, len(ids) - 1, 16)]
    assert loss_of(model, tmp_path) == pytest.approx(np.concatenate(losses).mean(), rel=1e-5)
    assert {tensor.dtype for tensor in tensors_in(model).values()} == {torch.float16}


@pytest.mark.parametrize(("is_tied", "factor"), [(False, 8), (True, 32)])
def test_scaled_rotation_follows_the_release(tmp_path, convert, is_tied, factor):
    weights = meta_weights()
    weights |= {"output.weight": weights["tok_embeddings.weight"]} if is_tied else {}
    model = convert(save_meta(tmp_path / "meta", weights, 1, use_scaled_rope=True))
    config = read_config(model)
    assert (config["tie_word_embeddings"], config["rope_scaling"]["factor"]) == (is_tied, factor)
    assert np.isfinite(loss_of(model, tmp_path))


@pytest.mark.parametrize(
    ("params", "lost", "message"),
    [
        ({}, "consolidated.01.pth", "consolidated.01.pth: does not exist"),
        ({}, "consolidated.03.pth", "check that no consolidated.*.pth is missing"),
        ({}, "params.json", "params.json: does not exist"),
        ({"n_layers": 1}, None, "layers.1.attention.wk.weight is no part"),
        ({"n_layers": 3}, None, "layers.2.attention_norm.weight is missing"),
        ({"n_heads": "4"}, None, "n_heads is not a positive integer"),
        ({"sliding_window": 8}, None, "sliding_window is not an option"),
    ],
)
def test_parts_that_make_no_llama_are_refused(tmp_path, convert, params, lost, message):
    folder = save_meta(tmp_path / "meta", meta_weights(), 4, **params)
    if lost:
        (folder / lost).unlink()
    assert message in convert(folder, status=2)


# BMTrain


def test_bmtrains_names_values_and_configuration_stay(tmp_path, convert):
    tensors = {"input_embedding.weight": torch.randn(9, 4).half(), "encoder.x": torch.ones(4)}
    torch.save(tensors, tmp_path / "cpm-500.pt")
    torch.save({"states": 1}, tmp_path / "cpm-500.data.pt")
    assert "--config FILE" in convert(tmp_path, status=2)
    (tmp_path / "other.json").write_text('{"dim_model": 8}')
    assert "has width 4" in convert(tmp_path, status=2)
    (tmp_path / "small.json").write_text('\ufeff{"dim_model": 4,\r\n "half": true}')
    model = convert(tmp_path, "--config", tmp_path / "small.json")
    assert_equal(tensors_in(model), tensors)
    assert read_config(model) == {"dim_model": 4, "half": True}


# Bad input


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_pickle_is_not_run(tmp_path, convert):
    torch.save({"weight": MakesFolder(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    assert "holds more than tensors" in convert(tmp_path, status=2)


@pytest.mark.parametrize("name", ["../outside.bin", "{}/outside.bin", 7])
def test_a_name_in_the_index_cannot_leave_the_folder(tmp_path, convert, name):
    torch.save(pickled(tmp_path / "old", "gpt2"), tmp_path / "outside.bin")
    index = {"weight_map": {"transformer.wte.weight": name.format(tmp_path) if name != 7 else 7}}
    (tmp_path / "old/pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert "not inside the model's folder" in convert(tmp_path / "old", status=2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-200], "is damaged"),
        (lambda _: b"", "is damaged"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, convert, damage, message):
    pickled(tmp_path / "old", "gpt2")
    file = tmp_path / "old/pytorch_model.bin"
    file.write_bytes(damage(file.read_bytes()))
    error = convert(file, status=2)
    assert error.startswith(f"{file}: ") and message in error


def test_the_format_that_cannot_be_loaded_safely_is_refused(tmp_path, convert):
    pickled(tmp_path / "old", "gpt2", _use_new_zipfile_serialization=False)
    assert "PyTorch before 1.6" in convert(tmp_path / "old", status=2)


def test_an_output_that_holds_files_is_left_alone(tmp_path, convert):
    pickled(tmp_path / "out", "gpt2")
    assert "name a new or empty folder" in convert(tmp_path / "out", status=2)
