"""render_chat.py and `llmtrain prepare` against apply_chat_template and the library's offsets."""

import json
import random
import sys
from itertools import pairwise

import pytest
from harness import PUBLIC_DATA, read_documents, write_records
from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

import render_chat
from test_tokenizer import FIXTURES, VARIANTS, dataset_of, reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def each_file(pattern):
    files = [pytest.param(path, id=path.stem) for path in sorted(PUBLIC_DATA.glob(pattern))]
    return files or [pytest.param(None, marks=pytest.mark.skip(reason="no public test data"))]


def prepare(folder, tokenizer, source):
    """The ids and the loss mask of each record."""
    dataset = dataset_of(folder, source, tokenizer)
    return list(zip(read_documents(dataset), read_documents(dataset, "loss_mask"), strict=True))


def overlaps(offsets, spans):
    return [any(a < end and begin < b for begin, end in spans) for a, b in offsets]


def as_chat(record):
    """The messages and tools, as a user of Transformers would pass them."""

    def calling(calls):
        return {"role": "assistant", "content": "", "tool_calls": calls}

    if "messages" in record:
        *messages, last = json.loads(json.dumps(record["messages"]))
        for call in last["tool_calls"]:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return [*messages, calling(last["tool_calls"])], record["tools"]
    if "conversations" in record:
        tools = [{"type": "function", "function": f} for f in json.loads(record.get("tools", "[]"))]
        return [
            calling([{"type": "function", "function": json.loads(turn["value"])}])
            if turn["from"] == "function_call"
            else {"role": ROLES[turn["from"]], "content": turn["value"]}
            for turn in record["conversations"]
        ], tools or None
    question = record.get("question") or "\n".join(
        filter(None, [record["instruction"], record["input"]])
    )
    answer = record.get("answer") or record["output"]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], None


@pytest.fixture(scope="module")
def tokenizer():
    # AutoTokenizer would put GPT-2's pre-tokenizer in place of the one in tokenizer.json.
    return PreTrainedTokenizerFast.from_pretrained(MODEL)


def expected_texts(tokenizer, template, record):
    """Of the conversation up to each reply; None if it is rejected, or would lose its tools."""
    messages, tools = as_chat(record)
    ends = [i + 1 for i, message in enumerate(messages) if message["role"] == "assistant"]
    options = {"tools": tools, "chat_template": template, "tokenize": False}
    try:
        texts = [tokenizer.apply_chat_template(messages[:end], **options) for end in ends]
    except Exception:
        return None
    return None if tools and "tools" not in (template or tokenizer.chat_template) else texts


@pytest.mark.parametrize("template", [pytest.param(None, id="own"), *each_file("templates/*")])
@pytest.mark.parametrize("chats", each_file("chat/*.json*"))
def test_text_and_ids_equal_apply_chat_template(
    tmp_path, monkeypatch, capsys, tokenizer, chats, template
):
    text = chats.read_text()
    records = json.loads(text) if text[0] == "[" else list(map(json.loads, text.splitlines()))
    records = records[:: len(records) // 50 + 1]
    source, output = write_records(tmp_path / "in.jsonl", records), tmp_path / "out.jsonl"
    words = ["", MODEL, source, output, "--skip-bad"]
    words += ["--template", template] if template else []
    words += ["--fields", "question", "answer"] if "question" in records[0] else []
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    status = render_chat.main()

    expected = [expected_texts(tokenizer, template and template.read_text(), r) for r in records]
    errors = capsys.readouterr().err
    assert [f"in.jsonl:{i + 1}: " in errors for i in range(len(records))] == [
        texts is None for texts in expected
    ]
    assert status == (0 if any(expected) else 2)
    if status:
        return
    samples = list(map(json.loads, output.read_bytes().splitlines()))
    starts = [i for i, sample in enumerate(samples) if "continues_conversation" not in sample]
    for texts, (begin, end) in zip(
        filter(None, expected), pairwise([*starts, len(samples)]), strict=True
    ):
        own = samples[begin:end]
        assert [sample["text"] for sample in own] == (texts if len(own) > 1 else texts[-1:])
        assert sum(len(sample["train_spans"]) for sample in own) == len(texts)

    documents = prepare(tmp_path, hf_hub_download(MODEL, "tokenizer.json"), "out.jsonl")
    for sample, (ids, mask) in zip(samples, documents, strict=True):
        encoded = tokenizer(sample["text"], add_special_tokens=False, return_offsets_mapping=True)
        data = sample["text"].encode()
        spans = [[len(data[:at].decode()) for at in span] for span in sample["train_spans"]]
        assert ids == encoded["input_ids"]
        assert mask == overlaps(encoded["offset_mapping"], spans)


# These fuse or drop characters, and a border among those belongs to neither side.
INEXACT = {"lowercase", "unknown_fused", "unknown_dropped"}


@pytest.mark.parametrize("name", sorted(VARIANTS.keys() - INEXACT))
def test_a_token_trains_if_it_overlaps_a_span(tmp_path, name):
    tokenizer = reference(tmp_path, FIXTURES["variant_json"](VARIANTS[name]))
    tokenizer.post_processor = None  # which may trim spaces from the offsets
    rng = random.Random(0)
    words = ["the", " fox", " ", "\n", "é", " naïve", "12", ".", "ing", "</s>", "<|endoftext|>"]
    cases = []
    for _ in range(200):
        text = "".join(rng.choices(words, k=12))
        borders = sorted(rng.sample(range(len(text) + 1), 4))
        cases.append((text, [borders[:2], borders[2:]]))
    records = [
        {
            "text": text,
            "train_spans": [[len(text[:at].encode()) for at in span] for span in spans],
            "add_special_tokens": False,
        }
        for text, spans in cases
    ]
    write_records(tmp_path / "x.jsonl", records)
    documents = prepare(tmp_path, "tokenizer.json", "x.jsonl")
    for (text, spans), (ids, mask) in zip(cases, documents, strict=True):
        encoded = tokenizer.encode(text, add_special_tokens=False)
        assert ids == encoded.ids
        assert mask == overlaps(encoded.offsets, spans), (text, spans, encoded.tokens)
