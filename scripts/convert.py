#!/usr/bin/env python3
"""Turns weights that PyTorch pickled into a folder that llmtrain reads as model.path.

    scripts/convert.py hub-model/ models/converted              pytorch_model.bin, or its shards
    scripts/convert.py Meta-Llama-3-8B/ models/llama-3-8b       consolidated.*.pth and params.json
    scripts/convert.py cpm-1000.pt models/cpm --config 10b.json     saved by BMTrain

Only tensors are loaded: no code in a file is run. Values and element types stay as they are.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from project import InputError, require

if TYPE_CHECKING:
    from converting.files import Model

SIDE_FILES = [
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
    "vocabulary.txt",
]


def save(model: "Model", source: Path, output: Path, shard_bytes: int) -> int:
    """The folder appears whole or not at all. Returns the number of tensors."""
    from converting.files import write_tensors

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", output.name + ".", output.parent) as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(model.config, indent=2) + "\n")
        count = write_tensors(model.tensors, folder, shard_bytes)
        for name in SIDE_FILES:
            if (source / name).is_file():
                shutil.copyfile(source / name, folder / name)
        folder.rename(output)
    return count


def convert(args: argparse.Namespace) -> None:
    from converting.formats import open_model

    output = args.output.resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{args.output}: exists already; name a new or empty folder")
    model = open_model(args.input, args.config)
    source = args.input if args.input.is_dir() else args.input.parent
    count = save(model, source, output, int(args.shard_gb * 1e9))
    print(f"wrote {count} tensors; use model.path={args.output}")
    if not (output / "tokenizer.json").exists() and not (output / "vocabulary.txt").exists():
        print(f"to train on text, set model.tokenizer to {model.tokenizer_hint}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "input", metavar="INPUT", type=Path, help="a file of weights, or its folder"
    )
    parser.add_argument("output", metavar="OUTPUT_FOLDER", type=Path, help="new or empty")
    parser.add_argument(
        "--config", metavar="FILE", type=Path, help="the model's sizes, if not beside the weights"
    )
    parser.add_argument(
        "--shard-gb",
        metavar="G",
        type=float,
        default=5,
        help="the most in a file, and in memory (5)",
    )
    args = parser.parse_args()
    require("convert", "numpy", "safetensors", "torch")
    try:
        convert(args)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    except OSError as error:
        print(f"nothing was converted: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
