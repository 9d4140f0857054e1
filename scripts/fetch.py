#!/usr/bin/env python3
"""Downloads a deck's model and tokenizer into the Hugging Face Hub cache, where llmtrain looks.

    scripts/fetch.py inputs/maskllm.in [group.key=value ...]
    scripts/fetch.py distilbert/distilgpt2

Run it where there is a network, such as a login node. If HF_HOME or HF_HUB_CACHE moves the cache,
set it for the job too.
"""

import argparse
import contextlib
import io
import re
import shlex
import sys
from pathlib import Path

from project import InputError, require

CONFIG_FILES = ["config.json", "generation_config.json"]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
PICKLED_FILES = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


def is_hub_name(name: str) -> bool:
    shaped = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
    return bool(shaped) and not name.endswith((".in", ".nml", ".json")) and not Path(name).exists()


def read_model_group(deck: Path) -> dict[str, str]:
    require("base", "f90nml")
    import f90nml

    try:
        text = deck.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{deck}: {error.strerror}; give a deck or a Hub name") from error
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # f90nml prints its tables on bad input
            group = f90nml.reads(text).get("model", {})
        # Fortran joins the lines of a continued string; f90nml keeps the break.
        return {key: str(value).replace("\n", "") for key, value in group.items() if value}
    except Exception as error:  # f90nml has no exception type of its own
        raise InputError(f"{deck}: not a valid deck; `llmtrain check {deck}` says why") from error


def model_keys(source: str, overrides: list[str]) -> dict[str, str]:
    """The keys of &model that a deck or a bare Hub name sets, with the overrides applied."""
    keys = {"path": source} if is_hub_name(source) else read_model_group(Path(source))
    for override in overrides:
        name, equals, value = override.partition("=")
        if not equals:
            raise InputError(f"command line: '{override}' is no override; write group.key=value")
        group, _, key = name.lower().partition(".")
        if group == "model":
            keys[key] = value.strip("'\"")
    return keys


def wanted_files(keys: dict[str, str]) -> dict[str, list[str]]:
    """The file patterns that the job needs from each model that it names."""
    wanted: dict[str, list[str]] = {}
    if path := keys.get("path"):
        random = keys.get("init", "").lower() == "random"
        wanted[path] = CONFIG_FILES + ([] if random else WEIGHT_FILES)
    if tokenizer := keys.get("tokenizer") or path:
        # A tokenizer's special tokens may be named only in its model's config.
        wanted[tokenizer] = wanted.get(tokenizer, CONFIG_FILES) + TOKENIZER_FILES
    return wanted


def download(name: str, patterns: list[str]) -> Path:
    """Returns the folder of the model's snapshot in the cache."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated: its publisher must grant you access.\n"
            f"  1. Accept the licence at https://huggingface.co/{name} and wait for approval.\n"
            "  2. Create a read token at https://huggingface.co/settings/tokens.\n"
            "  3. Run this command again with that token in HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{name} is neither a local path nor a model on the Hub; check its spelling and its "
            "quotes in the deck, and set HF_TOKEN if the model is private"
        ) from error


def fetch(name: str, patterns: list[str]) -> None:
    if Path(name).exists():
        print(f"{name} is local: nothing to download")
        return
    if not is_hub_name(name):
        raise InputError(f"{name} does not exist; give a local path or a Hub name, as owner/model")
    print(f"Fetching {name}", flush=True)
    folder = download(name, patterns)
    if WEIGHT_FILES[0] in patterns and not any(folder.glob(WEIGHT_FILES[0])):
        download(name, PICKLED_FILES)
        remedy = f"run `scripts/convert.py {shlex.quote(str(folder))} FOLDER`"
        if not any(folder.glob(PICKLED_FILES[0])):
            remedy = "load it in Transformers, call save_pretrained(FOLDER)"
        raise InputError(
            f"{name} has no safetensors weights; {remedy}, and set model.path to that folder"
        )
    if TOKENIZER_FILES[0] in patterns and not (folder / TOKENIZER_FILES[0]).exists():
        print(f"{name} has no tokenizer.json: to train on text, set model.tokenizer")
    print(f"{name} is in {folder}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", metavar="DECK", help="a deck, or the Hub name of a model")
    parser.add_argument("overrides", metavar="group.key=value", nargs="*", default=[])
    args = parser.parse_args()
    require("base", "huggingface_hub")
    try:
        keys = model_keys(args.source, args.overrides)
        if not keys:
            raise InputError(f"{args.source}: nothing to fetch; set path in &model")
        wanted = wanted_files(keys)
        if not wanted:
            print(f"{args.source} names no model.path or model.tokenizer: nothing to download")
        for name, patterns in wanted.items():
            fetch(name, patterns)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    except OSError as error:
        print(f"The download failed; check the network and the disk.\n{error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
