"""Renders conversations through a model's Jinja template, and finds the text to train on."""

import copy
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import accumulate
from pathlib import Path
from typing import NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from conversations import Conversation, Object, decode
from project import InputError

Span = tuple[int, int]

# Stands in for a piece of a record, to show where a template puts it. No filter changes it.
PROBE = "730194628551"
# What templates take for today, so that rendering is repeatable.
TODAY = datetime(2024, 7, 26)


@dataclass
class Sample:
    text: str
    spans: list[Span]  # in characters


class GenerationBlocks(jinja2.ext.Extension):
    """{% generation %}, whose output is the trained text. `border` is put on both its sides."""

    tags = {"generation"}  # noqa: RUF012
    border = ""
    is_used = False

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        self.is_used = True
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("enclose"), [], [], body)

    def enclose(self, caller: Callable[[], str]) -> str:
        return f"{self.border}{caller()}{self.border}"


def reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: object, **options: object) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})  # type: ignore[arg-type]


def read_json(path: Path) -> Object:
    """Empty for a file that does not exist."""
    try:
        return dict(json.loads(decode(path.read_bytes(), path))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: not a JSON object ({error}); get the file again") from error


def read_sources(folder: Path, config: Object, given: Path | None) -> tuple[Path, dict[str, str]]:
    """The file that holds the templates, and each by its name."""
    path = given or folder / "chat_template.jinja"
    if given or path.exists():
        return path, {"default": decode(path.read_bytes(), path)}
    path, sources = folder / "tokenizer_config.json", config.get("chat_template") or []
    if isinstance(sources, str):
        return path, {"default": sources}
    named = {entry["name"]: entry["template"] for entry in sources}
    if "default" not in named:
        raise InputError(
            f"{folder}: the model has no chat template; use its instruct version, or --template"
        )
    return path, named


class ChatTemplate:
    def __init__(self, folder: Path, template_file: Path | None = None) -> None:
        config = read_json(folder / "special_tokens_map.json")
        config |= read_json(folder / "tokenizer_config.json")
        spelt = {k: v.get("content") if isinstance(v, dict) else v for k, v in config.items()}
        self.tokens = {k: v for k, v in spelt.items() if k.endswith("_token") and type(v) is str}
        added = read_json(folder / "tokenizer.json").get("added_tokens", [])
        self.special = {*self.tokens.values(), *(t["content"] for t in added if t.get("special"))}
        self.warnings: set[str] = set()

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
        )
        self.blocks = GenerationBlocks(environment)
        environment.extensions[self.blocks.identifier] = self.blocks
        environment.filters["tojson"] = to_json
        environment.globals.update(raise_exception=reject, strftime_now=TODAY.strftime)
        path, sources = read_sources(folder, config, template_file)
        try:
            self.templates = {
                name: environment.from_string(sources[name])
                for name in sources.keys() & {"default", "tool_use"}
            }
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{path}:{error.lineno}: the template is not valid Jinja ({error.message}); "
                "correct it, or give another with --template"
            ) from error

    def render(self, chat: Conversation, *, prompts: bool = False) -> str:
        """`prompts` adds the header of the assistant's next turn."""
        name = "tool_use" if chat.tools and "tool_use" in self.templates else "default"
        own = {"messages": chat.messages, "tools": chat.tools, "add_generation_prompt": prompts}
        try:
            return self.templates[name].render(
                {"documents": None, **self.tokens, **chat.variables, **own}
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise InputError(
                f"the template rejects the conversation ({error}); correct it, or give another "
                "template with --template"
            ) from error

    def samples(self, chat: Conversation, loss: str) -> list[Sample]:
        """One, or one for each trained reply if the template rewrites earlier turns."""
        text = self.render(chat)
        self.check_nothing_is_lost(chat)
        if loss == "everything":
            return [Sample(text, [(0, len(text))])]
        replies = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
        trained = [i for i in replies if i > 0 and chat.messages[i].get("weight", 1)]
        if not trained:
            raise InputError("the conversation has no reply to train on; remove it")
        if loss == "last":
            trained = trained[-1:]
        if self.blocks.is_used and (spans := self.generated_spans(chat, text, replies, trained)):
            return [Sample(text, spans)]
        turns = [self.ending_with(chat, reply) for reply in trained]
        if all(text.startswith(turn.text[: turn.spans[0][1]]) for turn in turns):
            return [Sample(text, [turn.spans[0] for turn in turns])]
        return turns

    def generated_spans(
        self, chat: Conversation, text: str, replies: list[int], trained: list[int]
    ) -> list[Span]:
        """Those of the generation blocks; none if they cannot be matched to the replies."""
        self.blocks.border = PROBE
        try:
            pieces = self.render(chat).split(PROBE)
        finally:
            self.blocks.border = ""
        ends = list(accumulate(map(len, pieces)))
        spans = list(zip(ends[::2], ends[1::2], strict=False))
        if "".join(pieces) != text or (trained != replies and len(spans) != len(replies)):
            return []
        return spans if trained == replies else [spans[replies.index(i)] for i in trained]

    def ending_with(self, chat: Conversation, reply: int) -> Sample:
        """The conversation up to a reply, whose span runs through its end-of-turn token."""
        history = chat.messages[:reply]
        text = self.render(replace(chat, messages=[*history, chat.messages[reply]]))
        probed = replace(chat, messages=[*history, {"role": "assistant", "content": PROBE}])
        before, found, after = self.render(probed).rpartition(PROBE)
        prompt = self.render(replace(chat, messages=history), prompts=True)
        # Some templates word the prompt differently once it has its reply.
        start = prompt if text.startswith(prompt) else before
        trailer = after[self.end_of_turn(after) :]
        end = len(text) - len(trailer)
        if not (found and text.startswith(start) and text.endswith(trailer) and len(start) < end):
            raise InputError(
                f"cannot tell where the template puts message {reply + 1}; give --template one "
                "with {% generation %} blocks, or use --loss everything"
            )
        return Sample(text, [(len(start), end)])

    def end_of_turn(self, after_reply: str) -> int:
        """Where the first special token ends."""
        found = [(after_reply.find(t), -len(t)) for t in self.special if t and t in after_reply]
        if found:
            start, minus_length = min(found)
            return start - minus_length
        self.warnings.add(
            "the template ends a reply with no special token of this model, which may therefore "
            "never learn to stop"
        )
        return len(after_reply.rstrip())

    def check_nothing_is_lost(self, chat: Conversation) -> None:
        if not chat.tools and all(
            message["role"] in ("user", "assistant") and "tool_calls" not in message
            for message in chat.messages
        ):
            return
        probed = copy.deepcopy(chat)
        sites = [("tools", tool["function"], "name") for tool in probed.tools or []]
        for message in probed.messages:
            calls = message.get("tool_calls", [])
            sites += [("tool calls", call["function"], "name") for call in calls]
            if message["role"] == "tool":
                sites.append(("tool results", message, "content"))
            if message["role"] == "system":
                sites.append(("system message", message, "content"))
        for number, (_, holder, key) in enumerate(sites):
            holder[key] = f"{PROBE}{number}{PROBE}"
        shown = set(re.findall(rf"{PROBE}(\d+?){PROBE}", self.render(probed)))
        lost = sorted({kind for i, (kind, _, _) in enumerate(sites) if str(i) not in shown})
        if "system message" in lost:
            lost.remove("system message")
            self.warnings.add("the template leaves out system messages; --template gives another")
        if lost:
            raise InputError(
                f"the template leaves out the record's {' and '.join(lost)}; give one that shows "
                "them with --template"
            )
