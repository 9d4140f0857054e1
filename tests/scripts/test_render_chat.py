import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

import render_chat
from project import ROOT

PLAIN = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>;{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
WITH_TOOLS = "{{ tools | tojson }}" + PLAIN.replace(
    "</s>", "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}</s>"
)
FORGETFUL = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
WITH_BLOCKS = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
    "{% generation %}={{ m.content }}{% endgeneration %}{% endif %}{% endfor %}"
)


def messages(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": t} for i, t in enumerate(texts)]


CHAT = {"messages": messages("é[assistant]?", "ü</s>1", "b", "2")}
CALL = {"function": {"name": "f", "arguments": '{"b": "<é>", "a": 1}'}}
TOOL_CHAT = {
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "messages": [
        {"role": "user", "content": "q", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "result"},
        {"role": "assistant", "content": "a"},
    ],
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the script on records, or on a file that exists, and returns what it wrote."""
    monkeypatch.chdir(tmp_path)

    def run(records, *options, template=PLAIN, status=0):
        config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        name = records if isinstance(records, str) else "in.jsonl"
        if name is not records:
            (tmp_path / name).write_text("".join(json.dumps(r) + "\n" for r in records))
        monkeypatch.setattr(sys, "argv", ["render_chat.py", ".", name, "out.jsonl", *options])
        assert render_chat.main() == status
        assert not list(tmp_path.glob("*.partial"))
        output = tmp_path / "out.jsonl"
        return list(map(json.loads, output.read_bytes().splitlines())) if output.exists() else None

    return run


def trained(records):
    return [[r["text"].encode()[a:b].decode() for a, b in r["train_spans"]] for r in records]


def test_loss_modes(run):
    (record,) = run([CHAT])
    text = "<s>[user]é[assistant]?</s>;[assistant]ü</s>1</s>;[user]b</s>;[assistant]2</s>;"
    assert (record["text"], record["add_special_tokens"]) == (text, False)
    assert trained([record]) == [["ü</s>1</s>", "2</s>"]]
    assert trained(run([CHAT], "--loss", "last")) == [["2</s>"]]
    assert trained(run([CHAT], "--loss", "everything")) == [[text]]


def test_every_form_gives_the_same_sample(run):
    chat = messages("a", "1", "b\nc", "2")
    speakers = {"user": "Human", "assistant": "gpt"}
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
    first, *others = run(
        [
            {"messages": [{"role": "system", "content": "s"}, *chat]},
            {"messages": parts},
            {"conversations": [{"from": speakers[m["role"]], "value": m["content"]} for m in chat]},
            {"instruction": "b", "input": "c", "output": "2", "history": [["a", "1"]]},
        ],
        *("--system", "s"),
    )
    assert others == [first] * 3
    unweighted = {"messages": [chat[0], chat[1] | {"weight": 0}, *chat[2:]]}
    assert trained(run([{"prompt": chat[:3], "completion": chat[3:]}, unweighted])) == 2 * [
        ["2</s>"]
    ]
    assert run([{"q": "a", "r": "1"}], "--fields", "q", "r") == run([{"messages": chat[:2]}])


def test_every_kind_of_file_gives_the_same_samples(run, tmp_path):
    records = [CHAT | {"tools": None}, TOOL_CHAT]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1), "utf-8-sig", newline="\r\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.PARQUET")
    expected = run(records, template=WITH_TOOLS)
    assert run("a.json", template=WITH_TOOLS) == expected
    assert run("a.PARQUET", template=WITH_TOOLS) == expected


def test_calls_are_trained_and_results_are_not(run):
    call = '{"name": "f", "arguments": {"b": "<é>", "a": 1}}</s>'
    assert trained(run([TOOL_CHAT], template=WITH_TOOLS)) == [[call, "a</s>"]]


@pytest.mark.parametrize(
    ("template", "lost"),
    [
        (PLAIN, "tool calls and tools"),
        (WITH_TOOLS.replace("m.content", "m.content if m.role != 'tool'"), "tool results"),
    ],
)
def test_a_template_may_not_leave_out_tools(run, tmp_path, capsys, template, lost):
    assert run([TOOL_CHAT], template=template, status=2) is None
    assert f"in.jsonl:1: the template leaves out the record's {lost};" in capsys.readouterr().err
    (tmp_path / "other.jinja").write_text(WITH_TOOLS)
    assert run([TOOL_CHAT], "--template", "other.jinja", template=template)


def test_rewritten_history_gives_a_sample_for_each_reply(run):
    records = run([{"messages": messages("a", "think|1", "b", "more|2")}], template=FORGETFUL)
    assert trained(records) == [["think|1</s>"], ["more|2</s>"]]
    assert [r.get("continues_conversation") for r in records] == [None, True]
    assert "think" not in records[1]["text"]


def test_generation_blocks_are_the_spans(run):
    assert trained(run([CHAT], template=WITH_BLOCKS)) == [["=ü</s>1", "=2"]]
    assert trained(run([CHAT], "--loss", "last", template=WITH_BLOCKS)) == [["=2"]]


def test_show_marks_the_spans(run, capsys):
    run([CHAT], "--show")
    assert "[assistant]⟦ü</s>1</s>⟧;[user]b</s>;[assistant]⟦2</s>⟧;" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("record", "fragment"),
    [
        ({"question": "a"}, "--fields"),
        ({"messages": messages("a")}, "no reply"),
        ({"messages": messages("a", 3)}, "not a string"),
        ({"messages": messages("a", "\ud800")}, "surrogate"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "'robot'"),
        ({"messages": messages([{"type": "image_url"}], "a")}, "'image_url'"),
        ("words", "not a JSON object"),
    ],
)
def test_a_bad_record_is_named_and_the_output_stays(run, tmp_path, capsys, record, fragment):
    before = run([CHAT])
    (tmp_path / "a.json").write_text(f"[\n{json.dumps(CHAT)},\n\n{json.dumps(record)}\n]")
    for source, place in ([CHAT, CHAT, record], "in.jsonl:3: "), ("a.json", "a.json:4: "):
        assert run(source, status=2) == before
        (message,) = capsys.readouterr().err.splitlines()
        assert message.startswith(place)
        assert fragment in message
    assert run([CHAT, record, CHAT], "--skip-bad") == 2 * before


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('no') }}", "{{ messages.pop() }}", "{% if %}", None]
)
def test_a_template_that_rejects_or_fails_writes_nothing(run, template):
    assert run([CHAT], template=template, status=2) is None


def test_prompt_prints_exactly_the_text_before_a_reply(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(PLAIN)
    script = [sys.executable, ROOT / "scripts/render_chat.py"]
    printed = subprocess.check_output([*script, tmp_path, "--prompt", "é?", "--system", "s"])
    assert printed.decode() == "[system]s</s>;[user]é?</s>;[assistant]"
