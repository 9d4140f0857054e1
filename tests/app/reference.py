"""GPT-2, Llama and Qwen2 in float64 numpy, read from a Hugging Face folder.

It shares nothing with the binary; test_reference.py ties it to Transformers.
"""

import itertools

import numpy as np
from harness import read_config, read_tensors


def softmax(values, axis=-1):
    powers = np.exp(values - values.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def candidates(n, m=4):
    """The masks of a group, in the lexicographic order of their kept slots."""
    return np.array([np.isin(range(m), kept) for kept in itertools.combinations(range(m), n)])


def attend(queries, keys, values, scale, window=None):
    """Each argument is [head, position, channel]; heads of keys may serve several queries."""
    keys, values = (x.repeat(len(queries) // len(x), axis=0) for x in (keys, values))
    length = queries.shape[1]
    distance = np.subtract.outer(np.arange(length), np.arange(length))
    visible = (distance >= 0) & (distance < (window or length))
    scores = np.where(visible, scale * queries @ keys.swapaxes(1, 2), -np.inf)
    return (softmax(scores) @ values).swapaxes(0, 1).reshape(length, -1)


def split_heads(x, head_size):
    return x.reshape(len(x), -1, head_size).swapaxes(0, 1)


def rotary_frequencies(config):
    """The angle per position of each pair of channels, and the factor on sines and cosines."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta, size = rope.get("rope_theta") or config["rope_theta"], config["head_dim"]
    plain = theta ** (-np.arange(0, size, 2) / size)
    if rope.get("rope_type", "default") == "default":
        return plain, 1
    factor, original = rope["factor"], rope["original_max_position_embeddings"]
    if rope["rope_type"] == "llama3":
        bounds = [rope["low_freq_factor"], rope["high_freq_factor"]]
        slowed, amplitude = np.interp(original * plain / (2 * np.pi), bounds, [1, 0]), 1
    else:
        assert rope["rope_type"] == "yarn"
        fast, slow = size * np.log(original / (2 * np.pi * np.array([32, 1]))) / np.log(theta**2)
        bounds = [max(np.floor(fast), 0), min(np.ceil(slow), size - 1)]
        slowed, amplitude = np.interp(range(size // 2), bounds, [0, 1]), 1 + 0.1 * np.log(factor)
    return plain * (1 - slowed + slowed / factor), amplitude


class Model:
    def __init__(self, config, tensors):
        self.config = config
        self.tensors = {name: values.astype(np.float64) for name, values in tensors.items()}
        self._latest_inputs = {}

    @classmethod
    def load(cls, folder):
        return cls(read_config(folder), read_tensors(folder))

    def replacing(self, tensors):
        assert tensors.keys() <= self.tensors.keys()
        return Model(self.config, self.tensors | tensors)

    def logits(self, ids):
        is_gpt2 = self.config["model_type"] == "gpt2"
        states = self._gpt2(ids) if is_gpt2 else self._llama(ids)
        embedding = "transformer.wte" if is_gpt2 else "model.embed_tokens"
        head = embedding if self.config["tie_word_embeddings"] else "lm_head"
        return states @ self.tensors[f"{head}.weight"].T

    def linear_inputs(self, rows):
        """What each linear layer of the blocks multiplies, over some rows of ids."""
        seen = []
        for ids in rows:
            self.logits(ids)
            seen.append(dict(self._latest_inputs))
        return {name: np.concatenate([inputs[name] for inputs in seen]) for name in seen[0]}

    def token_losses(self, ids, seq_len):
        """The loss of predicting each token but the first, in windows of `seq_len` inputs."""
        losses = []
        for first in range(0, len(ids) - 1, seq_len):
            window = np.asarray(ids[first : first + seq_len + 1])
            probabilities = softmax(self.logits(window[:-1]))
            losses.extend(-np.log(probabilities[range(len(window) - 1), window[1:]]))
        return np.array(losses)

    def loss(self, ids, seq_len, scored=None):
        losses = self.token_losses(ids, seq_len)
        return losses.mean() if scored is None else losses[scored[1:]].mean()

    def _gpt2(self, ids):
        config, tensors = self.config, self.tensors

        def norm(x, name):
            x = x - x.mean(-1, keepdims=True)
            x = x / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_epsilon"])
            return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

        def linear(x, name):
            self._latest_inputs[f"{name}.weight"] = x
            return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

        head_size = config["n_embd"] // config["n_head"]
        x = tensors["transformer.wte.weight"][ids] + tensors["transformer.wpe.weight"][: len(ids)]
        for layer in range(config["n_layer"]):
            block = f"transformer.h.{layer}"
            qkv = np.split(linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn"), 3, axis=-1)
            scale = head_size**-0.5 / (
                layer + 1 if config["scale_attn_by_inverse_layer_idx"] else 1
            )
            mixed = attend(*(split_heads(part, head_size) for part in qkv), scale)
            x = x + linear(mixed, f"{block}.attn.c_proj")
            h = linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
            h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
            x = x + linear(h, f"{block}.mlp.c_proj")
        return norm(x, "transformer.ln_f")

    def _llama(self, ids):
        config, tensors = self.config, self.tensors
        frequencies, amplitude = rotary_frequencies(config)
        turns = amplitude * np.exp(1j * np.outer(range(len(ids)), frequencies))

        def norm(x, name):
            mean_square = (x**2).mean(-1, keepdims=True)
            return x / np.sqrt(mean_square + config["rms_norm_eps"]) * tensors[f"{name}.weight"]

        def linear(x, name):
            self._latest_inputs[f"{name}.weight"] = x
            return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

        def rotate(heads):
            real, imaginary = np.split(heads, 2, axis=-1)
            turned = (real + 1j * imaginary) * turns
            return np.concatenate([turned.real, turned.imag], axis=-1)

        x = tensors["model.embed_tokens.weight"][ids]
        for layer in range(config["num_hidden_layers"]):
            block = f"model.layers.{layer}"
            h = norm(x, f"{block}.input_layernorm")
            q, k, v = (
                split_heads(linear(h, f"{block}.self_attn.{part}_proj"), config["head_dim"])
                for part in "qkv"
            )
            slides = "layer_types" in config and config["layer_types"][layer] == "sliding_attention"
            window = config["sliding_window"] if slides else None
            mixed = attend(rotate(q), rotate(k), v, config["head_dim"] ** -0.5, window)
            x = x + linear(mixed, f"{block}.self_attn.o_proj")
            h = norm(x, f"{block}.post_attention_layernorm")
            gate, up = linear(h, f"{block}.mlp.gate_proj"), linear(h, f"{block}.mlp.up_proj")
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{block}.mlp.down_proj")
        return norm(x, "model.norm")
