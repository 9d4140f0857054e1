"""Tells the formats apart, and opens Hugging Face's and BMTrain's."""

import contextlib
from pathlib import Path

from converting import meta
from converting.files import Model, Tensors, read_json, read_tensors
from project import InputError

INDEX = "pytorch_model.bin.index.json"
PATTERNS = [INDEX, "pytorch_model.bin", "consolidated.00.pth", "*.pt", "*.pth", "*.bin"]


def find_weights(path: Path) -> Path:
    if not path.is_dir():
        is_shard = path.match("pytorch_model*.bin") and (path.parent / INDEX).exists()
        return path.parent / INDEX if is_shard and ("-" in path.name or not path.exists()) else path
    for pattern in PATTERNS:
        found = sorted(file for file in path.glob(pattern) if not file.name.endswith(".data.pt"))
        if len(found) > 1:
            raise InputError(f"{path}: holds {found[0].name} and {found[1].name}; name one file")
        if found:
            return found[0]
    if any(path.glob("*.safetensors")):
        raise InputError(f"{path}: holds safetensors already; use it as model.path")
    raise InputError(f"{path}: holds none of {', '.join(PATTERNS[1:])}; name a file of weights")


def read_shards(index: Path) -> Tensors:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index}: has no weight_map; download or copy it again")
    shards: dict[str, Tensors] = {}
    for name, file in weight_map.items():
        # Judged by the name alone: the Hub cache links its files to blobs outside the folder.
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise InputError(f"{index}: the file of {name} is not inside the model's folder")
        if file not in shards:
            shards[file] = read_tensors(index.parent / file)
        if name not in shards[file]:
            raise InputError(f"{index.parent / file}: lacks {name}, which the index places there")
    return {name: shards[file][name] for name, file in weight_map.items()}


def find_native_config(folder: Path) -> Path:
    """BMTrain saves none, but users keep it beside the weights, under any name."""
    found = []
    for file in sorted(folder.glob("*.json")):
        with contextlib.suppress(InputError):
            found += [file] if "dim_model" in read_json(file) else []
    if len(found) != 1:
        raise InputError(
            f"{folder}: holds {len(found)} configurations of CPM-Ant; name the one that these "
            "weights were trained with, as --config FILE"
        )
    return found[0]


def open_bmtrain(tensors: Tensors, file: Path, config_file: Path | None) -> Model:
    config_file = config_file or find_native_config(file.parent)
    config = read_json(config_file)
    table = tensors["input_embedding.weight"]
    if config.get("dim_model") != table.shape[-1]:
        raise InputError(
            f"{config_file}: dim_model is {config.get('dim_model')}, but {file} has width "
            f"{table.shape[-1]}; name the configuration that these weights were trained with"
        )
    return Model(config, tensors.items(), "the model's vocabulary file")


def open_model(path: Path, config_file: Path | None) -> Model:
    file = find_weights(path)
    tensors = read_shards(file) if file.name.endswith(".index.json") else read_tensors(file)
    if "tok_embeddings.weight" in tensors:
        return meta.open_llama(tensors, file, config_file or file.parent / "params.json")
    if "input_embedding.weight" in tensors:
        return open_bmtrain(tensors, file, config_file)
    return Model(read_json(config_file or file.parent / "config.json"), tensors.items())
