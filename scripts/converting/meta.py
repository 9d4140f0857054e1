"""Llama as Meta publishes it, in one or several model-parallel parts."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from converting.files import Model, Tensors, read_json, read_tensors
from project import InputError

KNOWN_PARAMS = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "norm_eps", "rope_theta"),
    *("use_scaled_rope", "multiple_of", "ffn_dim_multiplier", "max_seq_len", "max_batch_size"),
}
LLAMA_3_VOCABULARY = 128256


def read_parts(tensors: Tensors, file: Path) -> list[Tensors]:
    if not re.fullmatch(r"consolidated\.\d\d\.pth", file.name):
        return [tensors]
    count = len(list(file.parent.glob("consolidated.[0-9][0-9].pth")))
    paths = [file.with_name(f"consolidated.{number:02}.pth") for number in range(count)]
    return [tensors if path == file else read_tensors(path) for path in paths]


def with_split_halves(rows: torch.Tensor, head_size: int) -> torch.Tensor:
    """Meta rotates neighbouring rows together, and Hugging Face rows half a head apart."""
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


class Llama:
    def __init__(self, parts: list[Tensors], params: dict[str, Any], place: Path) -> None:
        self.parts, self.params, self.place = parts, params, place
        self.unused = {name for part in parts for name in part if not name.endswith("rope.freqs")}
        self.width, self.heads = params["dim"], params["n_heads"]
        self.key_heads = params.get("n_kv_heads") or self.heads
        self.head_size = self.width // self.heads
        self.mlp_width = sum(map(len, self.pieces("layers.0.feed_forward.w1.weight")))
        # Llama 3 divides the embedding by rows, and the earlier ones by columns.
        by_rows = self.pieces("tok_embeddings.weight")[0].shape[-1] == self.width
        self.embedding = torch.cat(self.pieces("tok_embeddings.weight"), 0 if by_rows else 1)
        self.vocabulary = len(self.embedding)
        self.check("tok_embeddings.weight", self.embedding, [self.vocabulary, self.width])
        self.head = self.embedding
        if "output.weight" in self.unused:
            self.head = self.joined("output.weight", 0, [self.vocabulary, self.width])
        self.is_tied = torch.equal(self.head, self.embedding)

    def pieces(self, name: str) -> list[torch.Tensor]:
        if not all(name in part for part in self.parts):
            raise InputError(f"{self.place}: {name} is missing; check params.json and the parts")
        if len({part[name].shape for part in self.parts}) > 1:
            raise InputError(f"{self.place}: the parts of {name} differ; take them from one model")
        self.unused.discard(name)
        return [part[name] for part in self.parts]

    def check(self, name: str, tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
        if list(tensor.shape) != shape:
            raise InputError(
                f"{self.place}: {name} comes to {list(tensor.shape)} in {len(self.parts)} part(s), "
                f"but params.json implies {shape}; check that no consolidated.*.pth is missing"
            )
        return tensor

    def joined(self, name: str, axis: int, shape: list[int], copies: int = 1) -> torch.Tensor:
        return self.check(name, torch.cat(self.pieces(name)[::copies], axis), shape)

    def gain(self, name: str) -> torch.Tensor:
        return self.check(name, self.pieces(name)[0], [self.width])

    def block(self, layer: int) -> Tensors:
        def matrix(name: str, axis: int, shape: list[int], copies: int = 1) -> torch.Tensor:
            return self.joined(f"layers.{layer}.{name}.weight", axis, shape, copies)

        square, wide = [self.width, self.width], [self.mlp_width, self.width]
        keys = [self.key_heads * self.head_size, self.width]
        copies = max(1, len(self.parts) // self.key_heads)  # where parts outnumber the key heads
        return {
            "input_layernorm": self.gain(f"layers.{layer}.attention_norm.weight"),
            "self_attn.q_proj": with_split_halves(
                matrix("attention.wq", 0, square), self.head_size
            ),
            "self_attn.k_proj": with_split_halves(
                matrix("attention.wk", 0, keys, copies), self.head_size
            ),
            "self_attn.v_proj": matrix("attention.wv", 0, keys, copies),
            "self_attn.o_proj": matrix("attention.wo", 1, square),
            "post_attention_layernorm": self.gain(f"layers.{layer}.ffn_norm.weight"),
            "mlp.gate_proj": matrix("feed_forward.w1", 0, wide),
            "mlp.up_proj": matrix("feed_forward.w3", 0, wide),
            "mlp.down_proj": matrix("feed_forward.w2", 1, wide[::-1]),
        }

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield "model.embed_tokens.weight", self.embedding
        for layer in range(self.params["n_layers"]):
            for name, tensor in self.block(layer).items():
                yield f"model.layers.{layer}.{name}.weight", tensor
        yield "model.norm.weight", self.gain("norm.weight")
        if not self.is_tied:
            yield "lm_head.weight", self.head
        if self.unused:
            raise InputError(
                f"{self.place}: {min(self.unused)} is no part of a Llama of these sizes"
            )

    def usual_positions(self) -> int:
        """params.json does not name the release, but these tell them apart."""
        if self.params.get("use_scaled_rope"):
            return 131072
        if self.vocabulary >= LLAMA_3_VOCABULARY:
            return 8192
        if self.params.get("rope_theta", 1e4) > 1e4:  # Code Llama
            return 16384
        return 2048 if self.params.get("norm_eps") == 1e-6 else 4096

    def config(self) -> dict[str, Any]:
        is_llama_3 = self.vocabulary >= LLAMA_3_VOCABULARY
        scaling = {
            "rope_type": "llama3",
            "factor": 32.0 if self.is_tied else 8.0,  # only Llama 3.2 ties its head
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.params["n_layers"],
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "hidden_act": "silu",
            "rms_norm_eps": self.params.get("norm_eps", 1e-5),
            "rope_theta": self.params.get("rope_theta", 1e4),
            "rope_scaling": scaling if self.params.get("use_scaled_rope") else None,
            "max_position_embeddings": self.params.get("max_seq_len") or self.usual_positions(),
            "tie_word_embeddings": self.is_tied,
            "bos_token_id": 128000 if is_llama_3 else 1,
            "eos_token_id": 128001 if is_llama_3 else 2,
            "torch_dtype": str(self.embedding.dtype).removeprefix("torch."),
        }


def open_llama(tensors: Tensors, file: Path, params_file: Path) -> Model:
    params = read_json(params_file)
    for key in ("dim", "n_layers", "n_heads"):
        if not isinstance(params.get(key), int) or params[key] < 1:
            raise InputError(f"{params_file}: {key} is not a positive integer; use Meta's own file")
    # Another family's option, if ignored, would give a model that loads and is wrong.
    if unknown := sorted(key for key in params.keys() - KNOWN_PARAMS if params[key]):
        raise InputError(f"{params_file}: {unknown[0]} is not an option of Llama 1 to 3")
    llama = Llama(read_parts(tensors, file), params, file.parent)
    return Model(llama.config(), llama.tensors())
