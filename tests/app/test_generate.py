"""`llmtrain generate`, against greedy decoding without a cache by the numpy reference."""

import json
import shlex
import shutil
import string
from pathlib import Path

import pytest
from harness import (
    FAILED,
    FAMILIES,
    STOPPED,
    TOKENIZERS,
    Job,
    copy_model,
    describe_model,
    llmtrain,
    snapshot,
    tiny_job,
    write_records,
)

from reference import Model

LETTERS = string.ascii_letters + "\n"  # one for each token of the tiny models
PROMPT = "TheMillersWheel"  # longer than every window
TOKENS = 24


def write_tokenizer(folder, letters=LETTERS, start=None, **sections):
    vocabulary = {letter: index for index, letter in enumerate(letters) if letter != "_"}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    content = {"model": model, "decoder": {"type": "Fuse"}}
    if start:
        content["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": start}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {start: {"ids": [vocabulary[start]]}},
        }
    (folder / "tokenizer.json").write_text(json.dumps(content | sections))


def endless_model(folder, family):
    model = copy_model(family, folder / "model", eos_token_id=None)
    (model / "generation_config.json").unlink()
    write_tokenizer(model)
    return model


def talker(folder, family="llama"):
    """A deck with no data, and its model, which has no end token."""
    model = endless_model(folder, family)
    settings = {"run.recipe": "pretrain", "model.path": model}
    return Job(folder, settings | {"generate.prompt": PROMPT, "generate.tokens": TOKENS}), model


def greedy(model, prompt=PROMPT, count=TOKENS, allowed=LETTERS):
    reference, text = Model.load(model), prompt
    for _ in range(count):
        logits = reference.logits([LETTERS.index(letter) for letter in text])[-1]
        text += max(allowed, key=dict(zip(LETTERS, logits, strict=True)).get)
    return text[len(prompt) :]


def statistics(run):
    return dict(word.split("=") for word in run.stderr.splitlines()[-1].split())


def generate(job, *overrides, **options):
    return job.call("generate", *overrides, **options)


@pytest.mark.parametrize("device", ["", "late"])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_is_the_references(tmp_path, family, device):
    job, model = talker(tmp_path, family)
    prompt = PROMPT[:3] if device else PROMPT  # the window fills later, or at once
    run = generate(job, f"generate.prompt={prompt}", env={"LLMTRAIN_TEST_DEVICE": device})
    assert run.stdout == greedy(model, prompt)


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "device"),
    [
        ("gpt_neox", 2, "", ""),
        ("gpt_bigcode", 2, "tensor=2", ""),
        ("qwen3", 3, "tensor=3", "late"),
        ("gpt2", 2, "pipeline=2", "late"),
        ("mistral", 2, "context=2", ""),
        ("qwen2", 3, "tensor=1 shard=full", "late"),
        ("mixtral", 2, "expert=2", "late"),
        ("llama", 4, "tensor=2 pipeline=2", ""),
        ("mixtral", 4, "pipeline=2 expert=2 shard=full", ""),
    ],
)
def test_every_layout_gives_that_text(tmp_path, family, ranks, layout, device):
    job, model = talker(tmp_path, family)
    keys = [f"parallel.{word}" for word in layout.split()]
    run = generate(job, *keys, ranks=ranks, env={"LLMTRAIN_TEST_DEVICE": device})
    assert run.stdout == greedy(model)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_it_is_the_same_without_the_cache(tmp_path, family):
    job, _ = talker(tmp_path, family)
    job.set({"generate.temperature": 1})
    assert generate(job, "generate.cache=F").stdout == generate(job).stdout


@pytest.mark.parametrize("context", [6, 20])
def test_a_cropped_context_goes_on_past_the_last_position(tmp_path, context):
    job, model = talker(tmp_path, "gpt2")
    text = PROMPT
    for _ in range(70):
        text += greedy(model, text[-context:], count=1)
    run = generate(job, f"generate.context={context}", "generate.tokens=70")
    assert PROMPT + run.stdout == text
    job.refused("generate.context=999", command="generate", naming=["generate.context", "only"])


def test_it_reports_on_stderr_and_changes_nothing(tmp_path):
    job, model = talker(tmp_path)
    before = snapshot(tmp_path)
    run = generate(job, "generate.tokens=5")
    assert snapshot(tmp_path) == before
    assert run.stdout == greedy(model, count=5)
    assert "using the model as loaded" in run.stderr
    wanted = {"prompt_tokens": "15", "tokens": "5", "tokens_per_pass": "1.00"}
    assert statistics(run).items() >= (wanted | {"stopped": "token_limit"}).items()
    assert float(statistics(run)["tokens_per_second"]) > 0


def test_it_uses_a_checkpoint_and_its_keys_may_change_at_a_restart(tmp_path, recipe):
    job = tiny_job(tmp_path, recipe)
    model = endless_model(tmp_path, "llama")
    job.set({"model.path": model, "schedule.lr": 0.05, "generate.prompt": "a"})
    job.train("run.stop_at=1", "generate.temperature=1", "generate.top_k=2", status=STOPPED)
    job.set({"generate.prompt": PROMPT, "generate.tokens": TOKENS})
    trained = job.train()
    (tmp_path / "train.jsonl").unlink()
    newest, first = generate(job), generate(job, "checkpoint.step=1")
    is_frozen = recipe == "speculator"
    assert newest.stdout == greedy(model if is_frozen else trained.model)
    assert (newest.stdout == greedy(model)) == is_frozen
    assert "after update 6" in newest.stderr
    assert "after update 1" in first.stderr
    assert generate(job, "parallel.shard=full", ranks=2).stdout == newest.stdout


def test_draws_follow_the_seed_and_the_sampling_keys(tmp_path):
    job, model = talker(tmp_path)
    job.set({"generate.temperature": 2})
    drawn = generate(job).stdout
    assert drawn != greedy(model)
    assert generate(job, "parallel.tensor=2", ranks=2).stdout == drawn
    assert generate(job, "run.seed=5").stdout != drawn
    assert generate(job, f"generate.prompt={PROMPT}{drawn[:4]}").stdout.startswith(drawn[4:])
    for narrowing in ("top_k=1", "top_p=0.001", "temperature=1e-9"):
        assert generate(job, f"generate.{narrowing}").stdout == greedy(model)


@pytest.mark.parametrize("file", ["config", "generation_config", "tokenizer_config"])
def test_it_stops_at_any_end_token(tmp_path, file):
    job, model = talker(tmp_path)
    text = greedy(model)
    end = list(dict.fromkeys(text))[2]
    unused = next(index for index, letter in enumerate(LETTERS) if letter not in text)
    path = model / f"{file}.json"
    fields = {"eos_token_id": [unused, LETTERS.index(end)], "eos_token": end}
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))
    run = generate(job)
    assert run.stdout == text[: text.index(end)]
    assert statistics(run)["stopped"] == "end_token"


def test_the_prompt_gets_one_start_token(tmp_path):
    job, model = talker(tmp_path)
    write_tokenizer(model, start="b")
    for prompt, seen in (("Mill", "bMill"), ("bMill", "bMill"), ("''", "b")):
        run = generate(job, f"generate.prompt={prompt}")
        assert run.stdout == greedy(model, seen)
        assert statistics(run)["prompt_tokens"] == str(len(seen))


def test_ids_that_the_tokenizer_lacks_are_never_made(tmp_path):
    job, model = talker(tmp_path)
    letters = "abc_e_g_i_k"
    write_tokenizer(model, letters)
    allowed = letters.replace("_", "")
    expected = greedy(model, "cake", allowed=allowed)
    assert generate(job, "generate.prompt=cake").stdout == expected != greedy(model, "cake")


def test_a_prompt_file_as_editors_save_it(tmp_path):
    job, model = talker(tmp_path)
    job.set({"generate.prompt": None, "generate.prompt_file": "chat.txt"})
    (tmp_path / "chat.txt").write_bytes("\ufeffUser\r\nHi\r\n".encode())
    # Its tokenizer would not pass over a BOM or a carriage return.
    content = json.loads((model / "tokenizer.json").read_text())
    write_tokenizer(model, model=content["model"] | {"unk_token": "a"})
    assert generate(job).stdout == greedy(model, "User\nHi\n")


def test_learned_positions_end_the_text(tmp_path):
    job, model = talker(tmp_path, "gpt2")
    prompt = (PROMPT * 7)[:94]
    run = generate(job, f"generate.prompt={prompt}")
    assert run.stdout == greedy(model, prompt, count=3)
    assert statistics(run)["stopped"] == "last_position"
    job.refused(f"generate.prompt={prompt}abc", command="generate", naming=["97", "96 positions"])


def test_rotary_positions_go_on_with_a_note(tmp_path):
    job, model = talker(tmp_path)
    run = generate(job, f"generate.prompt={PROMPT * 6}")
    assert run.stdout == greedy(model, PROMPT * 6)
    assert "made for 96" in run.stderr


def test_the_continuation_keeps_its_first_space(tmp_path):
    job, model = talker(tmp_path)
    text = greedy(model)
    steps = [
        {"type": "Replace", "pattern": {"String": text[0]}, "content": " "},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    write_tokenizer(model, decoder={"type": "Sequence", "decoders": steps})
    assert generate(job).stdout == text.replace(text[0], " ")


def test_only_generate_refuses_an_unknown_decoder(tmp_path):
    model = describe_model(tmp_path / "model", tokenizer="byte-level")
    content = json.loads((model / "tokenizer.json").read_text())
    (model / "tokenizer.json").write_text(json.dumps(content | {"decoder": {"type": "CTC"}}))
    (tmp_path / "text.txt").write_text("The wheel turns. " * 200)
    job = tiny_job(tmp_path, "pretrain")
    job.set({"model.path": model, "model.init": "random", "data.files": "text.txt"})
    job.call("prepare")
    job.refused("generate.prompt=a", command="generate", naming=["tokenizer.json", '"CTC"'])


@pytest.mark.parametrize(
    ("overrides", "naming"),
    [
        (["generate.prompt="], ["the prompt is empty"]),
        (["generate.prompt=a", "generate.prompt_file=latin.txt"], ["generate.prompt is set too"]),
        (["generate.prompt=", "generate.prompt_file=absent.txt"], ["absent.txt"]),
        (["generate.prompt=", "generate.prompt_file=latin.txt"], ["latin.txt", "not UTF-8"]),
        (["generate.top_k=5"], ["generate.top_k", "greedy"]),
        (["generate.top_p=0.9"], ["generate.top_p", "greedy"]),
        (["model.tokenizer=larger"], ["outside the model's vocabulary"]),
    ],
)
def test_bad_input(tmp_path, overrides, naming):
    job, _ = talker(tmp_path)
    (tmp_path / "latin.txt").write_bytes("café".encode("latin-1"))
    shutil.copytree(TOKENIZERS / "byte-level", tmp_path / "larger")
    job.refused(*overrides, command="generate", naming=naming)


def test_a_model_without_a_tokenizer_is_refused(job):
    job.refused("generate.prompt=a", command="generate", naming=["set model.tokenizer"])


def test_text_that_cannot_be_written_is_an_error(tmp_path):
    job, _ = talker(tmp_path)
    with Path("/dev/full").open("w") as full:
        assert "cannot write to stdout" in generate(job, stdout=full, status=FAILED).stderr


def test_a_model_tuned_on_eight_answers_stops_after_each(tmp_path):
    # The end token is the padding token too, which must not keep it from being learnt.
    model = copy_model("llama", tmp_path / "model", eos_token_id=52, pad_token_id=52)
    (model / "generation_config.json").unlink()
    write_tokenizer(model)
    answers = dict(
        zip("ABCDEFGH", ["no", "yes", "red", "blue", "one", "two", "cat", "horse"], strict=True)
    )
    records = [{"prompt": f"Q{key}", "completion": text} for key, text in answers.items()]
    write_records(tmp_path / "pairs.jsonl", records)
    job = Job(tmp_path, {"run.recipe": "lora", "model.path": model, "data.files": "pairs.jsonl"})
    job.set({"data.split": [1, 0, 0], "data.seq_len": 64, "schedule.global_batch": 1})
    job.set({"schedule.steps": 400, "schedule.lr": 0.01, "lora.targets": ["all-linear", "lm_head"]})
    job.train()
    for record in records:
        run = job.call("generate", f"generate.prompt={record['prompt']}")
        assert (run.stdout, statistics(run)["stopped"]) == (record["completion"], "end_token")


def test_the_command_suggested_after_training_a_speculator_decodes_with_it(tmp_path):
    job, model = tiny_job(tmp_path, "speculator"), endless_model(tmp_path, "llama")
    job.set({"model.path": model, "speculator.stage2_batch": 8})
    suggestion = job.train(f"generate.tokens={TOKENS}").stdout.splitlines()[-1]
    words = shlex.split(suggestion.split("llmtrain ")[1].replace("TEXT", PROMPT))
    run = llmtrain(*words, cwd=job.folder)
    assert run.stdout == greedy(model)
    assert "acceptance" in statistics(run)
