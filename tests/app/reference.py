"""The eight families in float64 numpy, read from a Hugging Face folder.

It shares nothing with the binary; test_reference.py ties it to Transformers.
"""

import itertools
import math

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


def activate(x, name):
    if name == "gelu":
        return x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2)))
    if name in ("gelu_new", "gelu_pytorch_tanh"):
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    if name == "relu2":
        return np.maximum(x, 0) ** 2
    assert name == "silu"
    return x / (1 + np.exp(-x))


def split_interleaved(qkv, heads):
    """Queries, keys and values, from outputs that hold all three of one head after another."""
    return qkv.reshape(len(qkv), heads, 3, -1).transpose(2, 1, 0, 3)


def rotary_frequencies(config, head_size):
    """The angle per position of each pair of channels, and the factor on sines and cosines."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or config.get("rotary_emb_base") or config["rope_theta"]
    size = int(head_size * (rope.get("partial_rotary_factor") or config.get("rotary_pct", 1)))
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


def rotate(heads, config):
    frequencies, amplitude = rotary_frequencies(config, heads.shape[-1])
    real, imaginary, rest = np.split(heads, [len(frequencies), 2 * len(frequencies)], axis=-1)
    angles = np.outer(range(heads.shape[1]), frequencies)
    turned = (real + 1j * imaginary) * amplitude * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, rest], axis=-1)


def window_of(config, layer):
    if "layer_types" in config:
        slides = config["layer_types"][layer] == "sliding_attention"
    else:
        slides = config.get("use_sliding_window", True) and layer >= config.get(
            "max_window_layers", 0
        )
    return config.get("sliding_window") if slides else None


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

    def _family(self):
        """The blocks, and the names of the embedding and the head."""
        return {
            "gpt2": (self._gpt2, "transformer.wte", "lm_head"),
            "gpt_bigcode": (self._gpt2, "transformer.wte", "lm_head"),
            "gpt_neox": (self._neox, "gpt_neox.embed_in", "embed_out"),
        }.get(self.config["model_type"], (self._llama, "model.embed_tokens", "lm_head"))

    def states(self, ids):
        run, embedding, _ = self._family()
        return run(self.tensors[f"{embedding}.weight"][ids])

    def logits(self, ids):
        _, embedding, head = self._family()
        head = embedding if self.config["tie_word_embeddings"] else head
        return self.states(ids) @ self.tensors[f"{head}.weight"].T

    def linear_inputs(self, rows):
        """What each linear layer of the blocks multiplies, over some rows of ids.

        An expert sees only the tokens that are routed to it.
        """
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

    def _linear(self, x, name):
        self._latest_inputs[f"{name}.weight"] = x
        weight = self.tensors[f"{name}.weight"]
        product = x @ (weight if self.config["model_type"] == "gpt2" else weight.T)
        return product + self.tensors.get(f"{name}.bias", 0)

    def _layer_norm(self, x, name):
        epsilon = self.config.get("layer_norm_epsilon") or self.config["layer_norm_eps"]
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return x * self.tensors[f"{name}.weight"] + self.tensors[f"{name}.bias"]

    def _rms_norm(self, x, name):
        mean_square = (x**2).mean(-1, keepdims=True)
        return (
            x / np.sqrt(mean_square + self.config["rms_norm_eps"]) * self.tensors[f"{name}.weight"]
        )

    def _gpt2(self, x):
        config, linear, norm = self.config, self._linear, self._layer_norm
        width, heads = config["n_embd"], config["n_head"]
        x = x + self.tensors["transformer.wpe.weight"][: len(x)]
        for layer in range(config["n_layer"]):
            block = f"transformer.h.{layer}"
            qkv = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
            if config.get("multi_query", True):
                parts = [qkv[:, :width], *np.split(qkv[:, width:], 2, axis=-1)]
                qkv = [split_heads(part, width // heads) for part in parts]
            else:
                qkv = split_interleaved(qkv, heads)
            scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1
            if config.get("scale_attn_by_inverse_layer_idx"):
                scale /= layer + 1
            x = x + linear(attend(*qkv, scale), f"{block}.attn.c_proj")
            h = linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
            x = x + linear(activate(h, config["activation_function"]), f"{block}.mlp.c_proj")
        return norm(x, "transformer.ln_f")

    def _neox(self, x):
        config, linear, norm = self.config, self._linear, self._layer_norm
        for layer in range(config["num_hidden_layers"]):
            block = f"gpt_neox.layers.{layer}"
            qkv = linear(norm(x, f"{block}.input_layernorm"), f"{block}.attention.query_key_value")
            q, k, v = split_interleaved(qkv, config["num_attention_heads"])
            mixed = attend(rotate(q, config), rotate(k, config), v, q.shape[-1] ** -0.5)
            y = x + linear(mixed, f"{block}.attention.dense")
            h = norm(
                x if config["use_parallel_residual"] else y, f"{block}.post_attention_layernorm"
            )
            h = activate(linear(h, f"{block}.mlp.dense_h_to_4h"), config["hidden_act"])
            x = y + linear(h, f"{block}.mlp.dense_4h_to_h")
        return norm(x, "gpt_neox.final_layer_norm")

    def _gated_mlp(self, x, module, names):
        gate, up, down = (f"{module}.{name}" for name in names)
        gates = activate(self._linear(x, gate), self.config["hidden_act"])
        return self._linear(gates * self._linear(x, up), down)

    def _experts(self, x, module):
        shares = softmax(x @ self.tensors[f"{module}.gate.weight"].T)
        ranks = np.argsort(-shares, axis=-1, kind="stable").argsort(axis=-1)
        chosen = ranks < self.config["num_experts_per_tok"]
        shares = shares / shares.sum(-1, keepdims=True, where=chosen)
        total = np.zeros_like(x)
        for expert, tokens in enumerate(chosen.T):
            output = self._gated_mlp(x[tokens], f"{module}.experts.{expert}", ["w1", "w3", "w2"])
            total[tokens] += shares[tokens, expert, None] * output
        return total

    def _llama(self, x):
        config, linear, norm = self.config, self._linear, self._rms_norm
        for layer in range(config["num_hidden_layers"]):
            block = f"model.layers.{layer}"
            h = norm(x, f"{block}.input_layernorm")
            q, k, v = (
                split_heads(linear(h, f"{block}.self_attn.{part}_proj"), config["head_dim"])
                for part in "qkv"
            )
            if config["model_type"] == "qwen3":
                q, k = norm(q, f"{block}.self_attn.q_norm"), norm(k, f"{block}.self_attn.k_norm")
            q, k = rotate(q, config), rotate(k, config)
            mixed = attend(q, k, v, config["head_dim"] ** -0.5, window_of(config, layer))
            x = x + linear(mixed, f"{block}.self_attn.o_proj")
            h = norm(x, f"{block}.post_attention_layernorm")
            if config["model_type"] == "mixtral":
                x = x + self._experts(h, f"{block}.block_sparse_moe")
            else:
                x = x + self._gated_mlp(h, f"{block}.mlp", ["gate_proj", "up_proj", "down_proj"])
        return norm(x, "model.norm")


class Speculator:
    def __init__(self, arrays, heads, scale_input):
        """A head that has no array of its own takes that of the one before."""
        self.arrays = {name: values.astype(np.float64) for name, values in arrays.items()}
        self.heads, self.scale_input = heads, scale_input

    def _array(self, pattern, head):
        name = pattern.format(head)
        return self.arrays[name] if name in self.arrays else self._array(pattern, head - 1)

    def judge(self, states, tokens):
        """Losses and hits, as [head, state]. `tokens` starts with the one after the first state."""

        def rms(x):
            return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

        of_state = 0.5 ** (0.5 / self.heads)
        of_token = np.sqrt((1 - of_state**2) * self.arrays["emb.0.weight"].shape[1] / 2)
        state, count = rms(states) / np.sqrt(2) if self.scale_input else states, len(states)
        losses, hits = [], []
        for head in range(self.heads):
            embedded = self._array("emb.{}.weight", head)[tokens[head : head + count]]
            mixed = state @ self._array("proj.{}.weight", head).T + of_token / of_state * embedded
            normed = rms(mixed) * self._array("ln.{}.weight", head)
            state = activate(normed + self._array("ln.{}.bias", head), "gelu")
            shares = softmax(state @ self._array("head.{}.weight", head).T)
            targets = tokens[head + 1 : head + 1 + count]
            losses.append(-np.log(shares[range(count), targets]))
            hits.append(shares.argmax(-1) == targets)
        return np.array(losses), np.array(hits)
