"""Reads records from JSON, JSON Lines or Parquet, and turns each into a list of messages."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from project import InputError

Object = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
}
SPACE = re.compile(r"[ \t\r\n]*")


@dataclass
class Conversation:
    messages: list[Object]  # a reply of weight 0 is not trained
    tools: list[Object] | None = None
    variables: Object = field(default_factory=dict)  # further ones, for the template


# Files


def decode(data: bytes, path: Path, first_line: int = 1) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        raise InputError(f"{path}:{line}: the text is not UTF-8; convert it with iconv") from error


def read_lines(path: Path) -> Iterator[tuple[str, object]]:
    with path.open("rb") as file:
        for number, data in enumerate(file, 1):
            if not (line := decode(data, path, number).strip()):
                continue
            try:
                yield f"{path}:{number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{path}:{number}: not valid JSON ({error.msg}); give one record on each line, "
                    "ended by LF or CRLF, or one array of records, and nothing else"
                ) from error


def read_array(path: Path) -> Iterator[tuple[str, object]]:
    text = decode(path.read_bytes(), path)
    decoder = json.JSONDecoder()

    def skip_space(at: int) -> int:
        space = SPACE.match(text, at)
        return space.end() if space else at

    line, counted, at = 1, 0, skip_space(text.index("[") + 1)
    try:
        while not (counted == 0 and text.startswith("]", at)):
            line, counted = line + text.count("\n", counted, at), at
            record, at = decoder.raw_decode(text, at)
            yield f"{path}:{line}", record
            if not text.startswith(",", at := skip_space(at)):
                break
            at = skip_space(at + 1)
        if text[at:].rstrip() != "]":
            raise json.JSONDecodeError("Expecting ',', or ']' and the end of the file", text, at)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{error.lineno}: not valid JSON ({error.msg}); correct it"
        ) from error


def without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def read_parquet(path: Path) -> Iterator[tuple[str, object]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            # A table gives each object the fields of all the others, as nulls.
            yield f"{path}:{number}", without_nulls(row)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a valid Parquet file ({error}); get it again") from error


def read_records(path: Path) -> Iterator[tuple[str, object]]:
    """Each record with its place, as FILE:LINE; for Parquet, the line is the row."""
    if is_parquet(path):
        return read_parquet(path)
    with path.open("rb") as file:
        opening = file.read(1 << 14).removeprefix(codecs.BOM_UTF8).lstrip()
    return read_array(path) if opening.startswith(b"[") else read_lines(path)


# Records


def as_object(value: object, name: str) -> Object:
    """Without its null fields, since templates may test only for a field's presence."""
    if not isinstance(value, dict):
        raise InputError(f"{name} is not a JSON object; correct or remove the record")
    return {key: item for key, item in value.items() if item is not None}


def as_list(value: object, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise InputError(f"{name} is not a list; correct or remove the record")
    return value


def as_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is missing or not a string; correct or remove the record")
    return value


def parsed(value: object, name: str) -> object:
    """Structures often arrive as JSON text, which a template would quote a second time."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise InputError(f"{name} does not hold valid JSON ({error.msg}); correct it") from error


def as_function(value: object, name: str) -> Object:
    """A tool or a call in OpenAI's wrapping, which ShareGPT leaves out."""
    entry = as_object(value, name)
    if "function" not in entry:
        entry = {"type": "function", "function": entry}
    entry["function"] = as_object(entry["function"], f"the function of {name}")
    as_text(entry["function"].get("name"), f"the name of {name}")
    return entry


def as_call(value: object) -> Object:
    call = as_function(value, "a tool call")
    arguments = parsed(call["function"].get("arguments") or {}, "a tool call's 'arguments'")
    call["function"]["arguments"] = arguments
    return call


def text_of_part(value: object) -> str:
    part = as_object(value, "a part of a message")
    if part.get("type") != "text":
        raise InputError(f"a message has a part of type {part.get('type')!r}; keep only text")
    return as_text(part.get("text"), "a part's text")


def as_message(value: object) -> Object:
    message = as_object(value, "a message")
    if "from" in message and "role" not in message:
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    role = as_text(message.get("role"), "a message's role").strip().lower()
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        role, calls = "assistant", parsed(message.pop("content", None), "a function_call") or [None]
    if role not in ROLES:
        raise InputError(f"the role {role!r} is unknown; use system, user, assistant or tool")
    message["role"] = ROLES[role]
    if calls:
        calls = parsed(calls, "'tool_calls'")
        message["tool_calls"] = list(map(as_call, calls if isinstance(calls, list) else [calls]))
        message["content"] = message.get("content") or ""
    if isinstance(message.get("content"), list):
        message["content"] = "".join(map(text_of_part, message["content"]))
    if not (message["role"] == "tool" and isinstance(message.get("content"), dict)):
        as_text(message.get("content"), f"the content of a message of role {role!r}")
    if message.get("weight", 1) not in (0, 1):
        raise InputError("a message's weight is neither 0 nor 1; correct it")
    return message


def as_messages(record: Object, name: str) -> list[Object]:
    return list(map(as_message, as_list(record[name], f"'{name}'")))


def exchange(question: object, answer: object) -> list[Object]:
    return [
        {"role": "user", "content": as_text(question, "the question")},
        {"role": "assistant", "content": as_text(answer, "the answer")},
    ]


def alpaca_messages(record: Object) -> list[Object]:
    messages = []
    for pair in as_list(record.get("history", []), "'history'"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError("'history' must hold pairs of a question and an answer; correct it")
        messages += exchange(*pair)
    question = as_text(record["instruction"], "'instruction'")
    if more := as_text(record.get("input", ""), "'input'"):
        question += f"\n{more}"
    return messages + exchange(question, as_text(record.get("output"), "'output'"))


def find_messages(record: Object, fields: list[str] | None) -> list[Object]:
    names = ", ".join(record) or "none"
    if fields:
        for name in fields:
            if name not in record:
                raise InputError(f"the record has no {name!r} (it has {names}); correct --fields")
        return exchange(*(as_text(record[name], repr(name)) for name in fields))
    for name in ("messages", "conversations"):
        if name in record:
            return as_messages(record, name)
    if "instruction" in record and "output" in record:
        return alpaca_messages(record)
    if isinstance(record.get("prompt"), list) and "completion" in record:
        context = [
            message | {"weight": 0} if message["role"] == "assistant" else message
            for message in as_messages(record, "prompt")
        ]
        return context + as_messages(record, "completion")
    if "prompt" in record and "completion" in record:
        raise InputError(
            "llmtrain reads a prompt and completion of plain text itself, with no template; to "
            "make a chat of them, add --fields prompt completion"
        )
    raise InputError(
        f"the record is no known kind of conversation (it has {names}); name its fields with "
        "--fields QUESTION ANSWER"
    )


def as_conversation(value: object, fields: list[str] | None, system: str | None) -> Conversation:
    """`fields` names a question and its answer; `system` serves a record that has none."""
    record = as_object(value, "the record")
    messages = find_messages(record, fields)
    if not messages:
        raise InputError("the record has no messages; remove it")
    if (opening := record.get("system") or system) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(opening, "'system'")})
    tools = parsed(record.get("tools") or record.get("functions") or [], "'tools'") or []
    name = "'chat_template_kwargs'"
    return Conversation(
        messages,
        [as_function(tool, "a tool") for tool in as_list(tools, "'tools'")] or None,
        as_object(parsed(record.get("chat_template_kwargs") or {}, name), name),
    )
