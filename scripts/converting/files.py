"""Reads pickled tensors and JSON, and writes safetensors."""

import json
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from project import InputError

Tensors = dict[str, torch.Tensor]
NamedTensors = Iterable[tuple[str, torch.Tensor]]

MOST_JSON_BYTES = 256 << 20
SAFE_TORCH = "2.10"  # earlier ones have known ways around weights_only


@dataclass
class Model:
    config: dict[str, Any]
    tensors: NamedTensors  # made one at a time
    tokenizer_hint: str = "the model's tokenizer.json, or its Hub name"


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: does not exist; name the model's configuration with --config")
    if path.stat().st_size > MOST_JSON_BYTES:
        raise InputError(f"{path}: holds over 256 MiB; check that it is the right file")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON ({error}); correct it") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: is not a JSON object; check that it is the right file")
    return content


def read_tensors(path: Path) -> Tensors:
    """They are mapped into memory, so a model may be larger than that."""
    if torch.__version__ < SAFE_TORCH:
        raise InputError(
            f"PyTorch {torch.__version__} may run code from a file; use {SAFE_TORCH} or later"
        )
    if not path.is_file():
        raise InputError(f"{path}: does not exist; check the path")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: is a Git LFS pointer; run 'git lfs pull' in its folder")
    if start.startswith(pickle.PROTO):
        raise InputError(
            f"{path}: is in the format of PyTorch before 1.6, which cannot be loaded weights-only; "
            "if you trust it, load it yourself and save it again with torch.save"
        )
    if not start.startswith(b"PK"):
        raise InputError(f"{path}: is damaged, or not PyTorch's; download or copy it again")
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: holds more than tensors, and was not loaded; save only the state_dict()"
        ) from error
    except Exception as error:  # a damaged file raises nearly anything
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{path}: is damaged ({cause}); download or copy it again") from error
    if isinstance(content, dict):
        wrapped = (content.get(key) for key in ("state_dict", "model", "module"))
        content = next((inner for inner in wrapped if isinstance(inner, dict)), content)
    if not isinstance(content, dict) or not content:
        raise InputError(f"{path}: holds no named tensors; save the model's state_dict()")
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            raise InputError(f"{path}: {name!r} is not a tensor; name a file of a model's weights")
    return content


def in_shards(tensors: NamedTensors, shard_bytes: int) -> Iterator[Tensors]:
    """Each is emptied when the next is asked for."""
    shard: Tensors = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard.clear()
            size = 0
        # A copy, since the format knows neither strides nor shared memory.
        shard[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard


def write_tensors(tensors: NamedTensors, folder: Path, shard_bytes: int) -> int:
    """Returns how many there were."""
    shard_of: dict[str, int] = {}
    total_bytes = 0
    for count, shard in enumerate(in_shards(tensors, shard_bytes), 1):
        try:
            safetensors.torch.save_file(shard, folder / str(count), {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(error) from error
        (folder / str(count)).chmod(folder.stat().st_mode & 0o666)  # the library ignores the umask
        shard_of |= dict.fromkeys(shard, count)
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
    files = {n: f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)}
    for number, name in files.items():
        (folder / str(number)).rename(folder / (name if count > 1 else "model.safetensors"))
    if count > 1:
        weight_map = {name: files[number] for name, number in shard_of.items()}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    return len(shard_of)
