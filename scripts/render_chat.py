#!/usr/bin/env python3
"""Renders conversations with a model's chat template, as records that llmtrain trains on.

    scripts/render_chat.py HuggingFaceTB/SmolLM2-135M-Instruct chats.json train.jsonl
    scripts/render_chat.py MODEL gsm8k.jsonl train.jsonl --fields question answer --show
    scripts/render_chat.py MODEL --prompt 'What is 6 x 7?'

INPUT is JSON, JSON Lines or Parquet, with OpenAI messages, ShareGPT or Alpaca records, or prompts
and completions that are lists of messages. docs/chats.md has the details.
"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from conversations import Object, as_conversation, is_parquet, read_records
from project import InputError, require, written_whole

if TYPE_CHECKING:
    from chat_template import ChatTemplate, Sample


def model_folder(name: str) -> Path:
    if (path := Path(name)).exists():
        return path if path.is_dir() else path.parent
    require("base", "huggingface_hub")
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # not the name of a model
        if isinstance(file := try_to_load_from_cache(name, "tokenizer.json"), str):
            return Path(file).parent
    raise InputError(
        f"{name} is neither a folder nor in the Hub cache; correct it, or run "
        f"scripts/fetch.py {name}"
    )


def pieces_of(sample: "Sample") -> list[str]:
    """The text, cut so that every second piece is trained."""
    borders = [0, *(at for span in sample.spans for at in span), len(sample.text)]
    return [sample.text[begin:end] for begin, end in pairwise(borders)]


def as_record(sample: "Sample", continues: bool) -> Object:
    try:
        ends = list(accumulate(len(piece.encode()) for piece in pieces_of(sample)))
    except UnicodeEncodeError as error:
        raise InputError("the record holds half of a surrogate pair; remove that escape") from error
    spans = list(zip(ends[::2], ends[1::2], strict=False))
    record = {"text": sample.text, "train_spans": spans, "add_special_tokens": False}
    return record | {"continues_conversation": True} if continues else record


def show(sample: "Sample") -> None:
    print("".join(f"⟦{p}⟧" if i % 2 else p for i, p in enumerate(pieces_of(sample))))


def render_file(template: "ChatTemplate", args: argparse.Namespace) -> Iterator[list[Object]]:
    """The records made of each conversation."""
    shows, is_empty = args.show, True
    for place, record in read_records(args.input):
        try:
            samples = template.samples(as_conversation(record, args.fields, args.system), args.loss)
            records = [as_record(sample, i > 0) for i, sample in enumerate(samples)]
        except InputError as error:
            if not args.skip_bad:
                raise InputError(f"{place}: {error}") from error
            print(f"{place}: skipped: {error}", file=sys.stderr)
            continue
        if shows:
            show(samples[-1])
        shows = is_empty = False
        yield records
    if is_empty:
        raise InputError(f"{args.input}: holds no conversation to train on; give another file")


def convert(template: "ChatTemplate", args: argparse.Namespace) -> None:
    output = args.output
    if output.exists() and (not output.is_file() or output.samefile(args.input)):
        raise InputError(f"{output}: cannot be replaced by the result; name a new file")
    if output.suffix.lower() not in (".jsonl", ".json", ".ndjson"):
        raise InputError(f"{output}: llmtrain would not read it as records; name it *.jsonl")
    conversations = samples = 0
    with written_whole(output) as file:
        for records in render_file(template, args):
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            conversations, samples = conversations + 1, samples + len(records)
    note = "; the template rewrites earlier turns" if samples > conversations else ""
    print(f"{output}: {samples:,} samples from {conversations:,} conversations{note}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's folder, or its name in the Hub cache")
    add("input", metavar="INPUT", type=Path, nargs="?")
    add("output", metavar="OUTPUT", type=Path, nargs="?", help="JSON Lines; optional with --show")
    add("--fields", metavar=("QUESTION", "ANSWER"), nargs=2, help="the fields of one exchange")
    add(
        "--loss",
        choices=["replies", "last", "everything"],
        default="replies",
        help="train on all replies (the default), on the last one, or on all the text",
    )
    add("--template", metavar="FILE", type=Path, help="a Jinja template to use instead")
    add("--system", metavar="TEXT", help="a system message for conversations that have none")
    add("--show", action="store_true", help="print a sample, with its trained spans in brackets")
    add("--skip-bad", action="store_true", help="report and skip records that cannot be rendered")
    add("--prompt", metavar="TEXT", help="only print this question, ready for llmtrain generate")
    args = parser.parse_intermixed_args()
    if args.prompt is None and not (args.output or (args.input and args.show)):
        parser.error("give INPUT and OUTPUT, INPUT and --show, or --prompt")
    if args.prompt is not None and (
        args.input or args.fields or args.show or args.skip_bad or args.loss != "replies"
    ):
        parser.error("--prompt goes only with --system and --template")
    return args


def main() -> int:
    args = parse_arguments()
    require("base", "jinja2")
    if args.input and is_parquet(args.input):
        require("parquet", "pyarrow")
    from chat_template import ChatTemplate

    try:
        template = ChatTemplate(model_folder(args.model), args.template)
        if args.prompt is not None:
            record = {"messages": [{"role": "user", "content": args.prompt}]}
            chat = as_conversation(record, None, args.system)
            sys.stdout.buffer.write(os.fsencode(template.render(chat, prompts=True)))
        elif args.output:
            convert(template, args)
        else:
            next(render_file(template, args))
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    except OSError as error:
        print(f"{error.filename or args.output}: {error.strerror}", file=sys.stderr)
        return 2 if error.filename else 1
    for warning in sorted(template.warnings):
        print(f"warning: {warning}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
