"""Training and export against Transformers, autograd and torch.optim, through the real binary."""

import collections
import itertools
import math
import tempfile

import numpy as np
import pytest
import torch
from harness import (
    FAMILIES,
    MODELS,
    ROOT,
    Job,
    as_stored,
    assert_agree,
    copy_model,
    random_ids,
    read_config,
    read_tensors,
    write_ids,
)
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SEED, ROWS, LENGTH, STEPS, RATE = 5, 3, 70, 4, 0.003
PATTERNS = torch.tensor(
    [[slot in kept for slot in range(4)] for kept in itertools.combinations(range(4), 2)]
).double()


def load(path, dtype=torch.float64):
    model, report = AutoModelForCausalLM.from_pretrained(
        path, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def as_saved(model, tensors):
    """From the names of the parameters in memory to those of the published files."""
    tensors = {name: value.detach().clone() for name, value in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(model.config).save_pretrained(folder, state_dict=tensors)
        return load_file(f"{folder}/model.safetensors")


def mean_loss(model, windows, weights=None, targets=None):
    logits = torch.func.functional_call(model, weights or {}, windows[:, :-1]).logits
    targets = windows[:, 1:] if targets is None else targets
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1))


def cosine_rate(step):
    return RATE * (0.1 + 0.9 * (1 + math.cos(math.pi * (step - 1) / STEPS)) / 2)


def whole_batch_job(folder, recipe, model):
    """Every row is the same, so that the order of rows plays no part."""
    row = random_ids(LENGTH, seed=3)
    ids = np.append(np.tile(row, ROWS), row[0])
    write_ids(folder / "ids.jsonl", ids)
    settings = {"run.recipe": recipe, "run.seed": SEED, "model.path": model}
    settings |= {"data.files": "ids.jsonl", "data.valid_files": "ids.jsonl"}
    settings |= {"data.seq_len": LENGTH, "model.dropout": 0, "optimizer.eps": 1e-5}
    settings |= {"schedule.steps": STEPS, "schedule.global_batch": ROWS, "schedule.lr": RATE}
    return Job(folder, settings), torch.tensor(ids[None, : LENGTH + 1])


def take_step(optimizer, step, clip):
    norm = torch.nn.utils.clip_grad_norm_(
        [parameter for group in optimizer.param_groups for parameter in group["params"]], clip
    )
    for group in optimizer.param_groups:
        group["lr"] = cosine_rate(step)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def assert_pretraining_follows_torch(folder, base):
    job, window = whole_batch_job(folder, "pretrain", base)
    run = job.train("optimizer.clip=0.5", ranks=2)

    model, config = load(base), read_config(base)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim in ranks], "weight_decay": decay}
        for ranks, decay in [({1}, 0.0), ({2, 3}, 0.1)]  # experts are stacked
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5)
    history = collections.defaultdict(list)
    for step in range(1, STEPS + 1):
        loss = mean_loss(model, window)
        history["loss"].append(loss.item())
        if config.get("output_router_logits"):
            router_loss = model(window[:, :-1]).aux_loss
            history["router_loss"].append(router_loss.item())
            loss = loss + config["router_aux_loss_coef"] * router_loss
        loss.backward()
        history["grad_norm"].append(take_step(optimizer, step, clip=0.5))

    for name, values in history.items():
        np.testing.assert_allclose(run.log()[f"train/{name}"], values, rtol=1e-5)
    weights = dict(model.named_parameters())
    gradients = {name: optimizer.state[value]["exp_avg"] for name, value in weights.items()}
    assert_agree(as_stored(run.arrays("mean"), config), as_saved(model, gradients))
    assert_agree(as_stored(run.arrays("value"), config), as_saved(model, weights), 1e-5)
    exported = dict(load(run.export).named_parameters())
    assert_agree(as_saved(model, exported), as_saved(model, weights), 2**-8)


@pytest.mark.parametrize("family", FAMILIES)
def test_pretraining_follows_torch(tmp_path, family):
    assert_pretraining_follows_torch(tmp_path, MODELS / family)


VARIANTS = {
    "bigcode with all heads": ("gpt_bigcode", {"multi_query": False}),
    "bigcode unscaled": ("gpt_bigcode", {"scale_attn_weights": False}),
    "neox sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "neox odd rotary": (
        "gpt_neox",
        {"use_parallel_residual": False, "rope_parameters": None, "rotary_pct": 0.4},
    ),
    "relu2": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "relu2"}),
    "gated relu2": ("mistral", {"hidden_act": "relu2"}),
    "fused experts": ("mixtral", {}),
    "router loss": ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.3}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_follow_torch(tmp_path, variant):
    """Their files have the names that Transformers 5 uses in memory."""
    family, fields = VARIANTS[variant]
    base = copy_model(family, tmp_path / "base", **fields)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(base, save_original_format=False)
    assert read_tensors(base).keys() == dict(model.named_parameters()).keys()
    assert_pretraining_follows_torch(tmp_path, base)


NEMOTRON = {"activation": "relu2", "parallel_residual": False, "rotary_fraction": 0.5}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *(pytest.param(family, {}, id=family) for family in FAMILIES),
        pytest.param("gpt_neox", NEMOTRON, id="nemotron"),
        pytest.param("qwen2", {"window": 9, "key_heads": 1, "head_size": 6}, id="qwen2 window"),
    ],
)
def test_transformers_loads_a_model_from_sizes(tmp_path, family, keys):
    job, window = whole_batch_job(tmp_path, "pretrain", None)
    sizes = {"family": family, "vocabulary": 53, "width": 32, "layers": 2, "heads": 4}
    job.set({f"model.{key}": value for key, value in (sizes | keys).items()})
    run = job.train("model.initial_deviation=0.2")
    loss = mean_loss(load(run.export), window).item()
    assert run.log()["valid/loss"][-1] == pytest.approx(loss, rel=1e-5)


def threefry(counter, key):
    """Threefry-4x32 with 13 rounds, from Salmon et al., "Parallel random numbers" (2011)."""
    rotations = [(10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)]
    keys = [*key, 0x1BD11BDA ^ key[0] ^ key[1] ^ key[2] ^ key[3]]
    x = [np.asarray(word, np.uint32) + np.uint32(k) for word, k in zip(counter, key, strict=True)]
    for index in range(13):
        pairs = [(0, 1), (2, 3)] if index % 2 == 0 else [(0, 3), (2, 1)]
        for (a, b), by in zip(pairs, rotations[index % 8], strict=True):
            x[a] = x[a] + x[b]
            x[b] = (x[b] << by | x[b] >> (32 - by)) ^ x[a]
        if index % 4 == 3:
            injection = index // 4 + 1
            x = [word + np.uint32(keys[(injection + i) % 5]) for i, word in enumerate(x)]
            x[3] = x[3] + np.uint32(injection)
    return x


def gumbel_noise(rows, groups, parameter, step, draw):
    """The noise that docs/maskllm.md defines, as [row, group, candidate]."""
    row, group = np.indices((rows, groups))
    a, b, c, d = threefry([group, row, 0 * row + step, 0 * row + draw], [SEED, 0, 2, parameter])
    parts = [a >> 11, b >> 11, c >> 11, d >> 11, a % 2048 * 1024 + b % 1024]
    parts.append(c % 2048 * 1024 + d % 1024)
    return torch.tensor(-np.log(-np.log((np.stack(parts, -1) + 0.5) / 2**21)))


def parameter_numbers(family):
    """Each masked matrix's place among the parameters, which selects its random stream."""
    first, per_block, offsets = {
        "gpt2": (2, 12, [2, 4, 8, 10]),
        "gpt_neox": (1, 12, [2, 4, 8, 10]),
        "llama": (1, 6, [1, 2, 4, 5]),
        "qwen2": (1, 7, [1, 3, 5, 6]),
    }[family]
    places = ["qkv", "attention_out", "mlp_in", "mlp_out"]
    return {
        f"blocks.{layer}.{place}.weight": first + layer * per_block + offset
        for layer in range(2)
        for place, offset in zip(places, offsets, strict=True)
    }


def masked_weights(model, masks):
    """`masks` are by the checkpoint's names; the result is by the model's."""
    flat = torch.cat([mask.flatten() for mask in masks.values()])
    ends = np.cumsum([mask.numel() for mask in masks.values()])
    positions = {
        name: np.arange(end - mask.numel(), end).reshape(mask.shape)
        for (name, mask), end in zip(masks.items(), ends, strict=True)
    }
    return {
        name: model.get_parameter(name) * flat[torch.tensor(where.copy())]
        for name, where in as_stored(positions, model.config.to_dict()).items()
    }


@pytest.mark.parametrize(
    ("family", "draws", "noise", "is_hard", "distillation"),
    [
        ("gpt2", 1, 1, False, 0),
        ("llama", 3, 1, False, 0),
        ("qwen2", 1, 1, True, 0.5),
        ("gpt2", 1, 0, True, 0.3),
        ("gpt_neox", 1, 1, False, 0),
    ],
)
def test_mask_learning_follows_torch(tmp_path, family, draws, noise, is_hard, distillation):
    job, window = whole_batch_job(tmp_path, "maskllm", MODELS / family)
    job.set({"maskllm.draws": draws, "maskllm.regulariser": 0.01, "optimizer.beta1": 0.9})
    job.set({"maskllm.noise": noise, "maskllm.hard": is_hard, "maskllm.distillation": distillation})
    start = job.train("run.stop_at=0", status=75).arrays("value")
    run = job.train(ranks=2)

    model = load(MODELS / family).requires_grad_(False)
    dense_predictions = model(window[:, :-1]).logits.softmax(-1)
    numbers = parameter_numbers(family)
    gates = {
        name: torch.tensor(start[f"{name}.gates"]).double().transpose(1, 2).requires_grad_()
        for name in numbers
    }
    optimizer = torch.optim.AdamW(gates.values(), betas=(0.9, 0.95), eps=1e-5, weight_decay=0.1)
    history = {"loss": np.zeros(STEPS), "regulariser": np.zeros(STEPS), "grad_norm": []}
    for step in range(1, STEPS + 1):
        done = (step - 1) / STEPS
        scale, temperature, reward = 100 + 400 * done, 4 - 3.95 * done, 0.01 * (1 - done)
        for draw in range(draws):
            masks = {}
            for name, logits in gates.items():
                gumbel = noise * gumbel_noise(*logits.shape[:2], numbers[name], step, draw)
                choice = ((scale * logits + gumbel) / temperature).softmax(-1)
                if is_hard:
                    choice = torch.eye(6)[choice.argmax(-1)] + choice - choice.detach()
                masks[name] = (choice @ PATTERNS).flatten(1)
            weights = masked_weights(model, masks)
            loss = mean_loss(model, window, weights)
            kept = sum(weight.square().sum() for weight in weights.values())
            taught = mean_loss(model, window, weights, dense_predictions)
            ((loss.lerp(taught, distillation) - reward * kept) / draws).backward()
            history["loss"][step - 1] += loss.item() / draws
            history["regulariser"][step - 1] += kept.item() / draws
        history["grad_norm"].append(take_step(optimizer, step, clip=1.0))

    for name, values in history.items():
        np.testing.assert_allclose(run.log()[f"train/{name}"], values, rtol=1e-4)
    for group, expected in {
        "value": gates,
        "mean": {name: optimizer.state[value]["exp_avg"] for name, value in gates.items()},
    }.items():
        arrays = {
            f"{name}.gates": x.detach().transpose(1, 2).numpy() for name, x in expected.items()
        }
        assert_agree(run.arrays(group), arrays)

    hard = {name: PATTERNS[logits.argmax(-1)].flatten(1) for name, logits in gates.items()}
    pruned, exported = masked_weights(model, hard), load(run.export)
    assert all(torch.equal(exported.get_parameter(name), pruned[name]) for name in pruned)
    assert run.log()["valid/loss"][-1] == pytest.approx(mean_loss(exported, window).item(), 1e-5)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_and_its_masked_export_score_as_in_transformers(tmp_path, name):
    snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
    text = (ROOT / "docs/deck.md").read_text()[:1200]
    (tmp_path / "text.txt").write_text(text)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([*tokenizer(text).input_ids, tokenizer.eos_token_id])
    length = len(ids) // 2 + 9

    def reference_loss(path):
        model = load(path, torch.float32)
        windows = [ids[None, : length + 1], ids[None, length:]]
        with torch.no_grad():
            total = sum(mean_loss(model, rows) * (rows.numel() - 1) for rows in windows)
        return total.item() / (len(ids) - 1)

    settings = {"run.recipe": "maskllm", "model.path": name, "data.seq_len": length}
    settings |= {"data.files": "text.txt", "data.valid_files": "text.txt"}
    job = Job(tmp_path, settings | {"schedule.steps": 1, "schedule.global_batch": 1})
    dense = job.call("eval").figures()
    assert dense["tokens"] == len(ids) - 1
    assert dense["loss"] == pytest.approx(reference_loss(name), abs=1e-4)

    run = job.train()
    assert run.log()["valid/loss"][-1] == pytest.approx(reference_loss(run.export), abs=1e-4)
    assert AutoTokenizer.from_pretrained(run.export)(text).input_ids == ids[:-1].tolist()
    weights = [w for key, w in read_tensors(run.export).items() if ".mlp." in key and w.ndim == 2]
    assert np.mean([np.mean(weight == 0) for weight in weights]) == pytest.approx(0.5, abs=1e-4)
