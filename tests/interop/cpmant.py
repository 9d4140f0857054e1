"""CPM-Ant+ in plain PyTorch, with whole masks and bias matrices. Run it to write its fixture."""

import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

BIAS = "position_bias.relative_attention_bias"
# In CPM-Live's own keys. The heads together are not as wide as the model.
CONFIG = {"vocab_size": 53, "dim_model": 20, "dim_ff": 28, "num_layers": 4, "num_heads": 3}
CONFIG |= {"dim_head": 6, "prompt_types": 8, "prompt_length": 2, "segment_types": 4}
CONFIG |= {"position_bias_num_buckets": 16, "position_bias_max_distance": 40, "half": False}
CONFIG |= {"mask_modules": [[False, False], [True, False], [False, True], [False, False]]}


def random_weights(config):
    width, inner, heads = config["dim_model"], config["dim_ff"], config["num_heads"]
    prompts, types = config["prompt_types"] * config["prompt_length"], config["segment_types"]
    shapes = {
        "input_embedding.weight": [config["vocab_size"] + prompts, width],
        "segment_embedding.weight": [types, width],
        BIAS: [config["position_bias_num_buckets"] + types**2, heads],
        "encoder.output_layernorm.weight": [width],
    }
    for layer, (no_attention, no_mlp) in enumerate(config["mask_modules"]):
        own = {}
        if not no_attention:
            joined = heads * config["dim_head"]
            own["self_att.layernorm_before_attention"] = [width]
            own |= {f"self_att.self_attention.project_{x}": [joined, width] for x in "qkv"}
            own["self_att.self_attention.attention_out"] = [width, joined]
        if not no_mlp:
            own |= {"ffn.layernorm_before_ffn": [width], "ffn.ffn.w_out": [width, inner]}
            own |= {f"ffn.ffn.w_in.w_{i}": [inner, width] for i in range(2)}
        shapes |= {f"encoder.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    return {
        name: torch.randn(shape) if len(shape) > 1 else 1 + 0.2 * torch.randn(shape)
        for name, shape in shapes.items()
    }


def bias_rows(config, segments):
    buckets, far = config["position_bias_num_buckets"], config["position_bias_max_distance"]
    place = torch.arange(len(segments))
    ahead = place[None, :] - place[:, None]
    exact, half = buckets // 4, buckets // 2
    spread = torch.log(ahead.abs().clamp(min=exact) / exact) / math.log(far / exact)
    coarse = (exact + (spread * (half - exact)).long()).clamp(max=half - 1)
    by_distance = torch.where(ahead.abs() < exact, ahead.abs(), coarse) + half * (ahead > 0)
    by_types = buckets + config["segment_types"] * segments[:, None] + segments[None, :]
    return torch.where(segments[:, None] == segments[None, :], by_distance, by_types)


def logits_of(weights, config, tokens, segments, context, spans):
    """Of one packed row."""

    def linear(name, x):
        matrix = weights[f"{name}.weight"]
        return x @ matrix.T / math.sqrt(matrix.shape[1])

    def norm(name, x):
        return weights[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    earlier = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
    seen = (spans[:, None] == spans[None, :]) & (context[None, :] | (~context[:, None] & earlier))
    bias = weights[BIAS][bias_rows(config, segments)].permute(2, 0, 1)
    x = weights["input_embedding.weight"][tokens] + weights["segment_embedding.weight"][segments]
    x = x / math.sqrt(config["dim_model"])
    for layer, (no_attention, no_mlp) in enumerate(config["mask_modules"]):
        at = f"encoder.layers.{layer}."
        if not no_attention:
            u = norm(at + "self_att.layernorm_before_attention", x)
            q, k, v = (
                linear(f"{at}self_att.self_attention.project_{part}", u)
                .unflatten(1, (config["num_heads"], -1))
                .transpose(0, 1)
                for part in "qkv"
            )
            scores = q @ k.mT / math.sqrt(config["dim_head"]) + bias
            mixed = scores.masked_fill(~seen, -math.inf).softmax(-1) @ v
            joined = mixed.transpose(0, 1).flatten(1)
            x = x + linear(at + "self_att.self_attention.attention_out", joined)
        if not no_mlp:
            u = norm(at + "ffn.layernorm_before_ffn", x)
            gate, up = (linear(f"{at}ffn.ffn.w_in.w_{i}", u) for i in range(2))
            x = x + linear(at + "ffn.ffn.w_out", F.gelu(gate) * up)
    return linear("input_embedding", norm("encoder.output_layernorm", x))


def write_fixture(folder):
    """Three examples: with scattered context, a predicted end, and a type that returns."""
    torch.manual_seed(0)
    stored = {name: values.bfloat16() for name, values in random_weights(CONFIG).items()}
    folder.mkdir(exist_ok=True)
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG) + "\n")

    spans = torch.arange(3).repeat_interleave(torch.tensor([75, 24, 51]))
    runs = torch.tensor([2, 73, 2, 9, 13, 2, 20, 10, 19])
    segments = torch.tensor([0, 1, 0, 1, 2, 0, 3, 2, 3]).repeat_interleave(runs)
    context = torch.where(spans == 1, segments != 2, (torch.rand(150) < 0.5) | (segments == 0))
    tokens = torch.randint(53, (150,)) + 16 * (segments == 0)
    scored = ~context.roll(-1)
    weights = {name: values.double().requires_grad_() for name, values in stored.items()}
    logits = logits_of(weights, CONFIG, tokens, segments, context, spans)[scored]
    loss = F.cross_entropy(logits, tokens.roll(-1)[scored])
    loss.backward()
    expected = {"tokens": tokens, "segments": segments, "context": context, "spans": spans}
    expected |= {"scored": scored, "logits": logits, "loss": loss}
    expected |= {f"cpmant.{name}": values.grad for name, values in weights.items()}
    expected = {name: value.detach().float().contiguous() for name, value in expected.items()}
    save_file(expected, folder.parent / "cpmant-expected.safetensors")


if __name__ == "__main__":
    write_fixture(Path(__file__).parents[1] / "fixtures/models/cpmant")
