"""Records with prompts or spans, and the packing of whole examples."""

import json
import re

import numpy as np
import pytest
from harness import (
    EXPOSE_GRADIENT,
    MODELS,
    NO_LOSS,
    REFUSED,
    STOPPED,
    Job,
    assert_agree,
    assert_identical,
    assert_one_message,
    assert_same_run,
    describe_model,
    random_ids,
    read_arrays,
    write_records,
)

from reference import Model

START, END = 1, 2  # of the sentencepiece tokenizer


def example(inputs, seed=0, prompt=None):
    """By default, the second half is trained."""
    ids = random_ids(inputs + 1, seed).tolist()
    prompt = (inputs + 1) // 2 if prompt is None else prompt
    return {"input_ids": ids, "labels": [NO_LOSS] * prompt + ids[prompt:]}


def examples(*lengths):
    return [example(inputs, seed) for seed, inputs in enumerate(lengths)]


def losses_alone(records, family="llama"):
    model = Model.load(MODELS / family)
    return np.concatenate(
        [
            model.token_losses(r["input_ids"], 16)[np.array(r["labels"][1:]) != NO_LOSS]
            for r in records
        ]
    )


def packed_job(folder, records, family="llama"):
    write_records(folder / "train.jsonl", records)
    return Job(
        folder,
        {
            "run.recipe": "pretrain",
            "model.path": MODELS / family,
            "model.dropout": 0,
            "data.files": "train.jsonl",
            "data.valid_files": "train.jsonl",
            "data.packing": "examples",
            "data.seq_len": 16,
            "schedule.steps": 1,
            "schedule.global_batch": 3,
        },
    )


def counts(run, share="training"):
    """Examples, tokens and rows."""
    found = re.search(rf"^{share}: (\S+) examples, (\S+) tokens, in (\S+) rows", run.stdout, re.M)
    return [int(number.replace(",", "")) for number in found.groups()]


MIXED = examples(16, 9, 7, 5, 4, 3, 2, 1)  # three rows


@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("gpt2", 2)])
def test_packed_examples_have_the_losses_that_they_have_alone(tmp_path, family, ranks):
    job = packed_job(tmp_path, MIXED, family)
    expected = losses_alone(MIXED, family)
    figures = job.call("eval", "schedule.micro_batch=2", ranks=ranks).figures()
    assert figures["tokens"] == len(expected)
    assert figures["loss"] == pytest.approx(expected.mean(), rel=1e-5)
    run = job.train("schedule.micro_batch=2", ranks=ranks)
    assert counts(run) == [8, 47, 3]
    assert "97.9% full" in run.stdout
    assert "80% within 9, 90% within 16, 99% within 16" in run.stdout
    assert run.log()["train/loss"][0] == pytest.approx(expected.mean(), rel=1e-5)


def test_packing_leaves_the_gradient_as_it_is(tmp_path):
    job = packed_job(tmp_path, examples(5, 6, 7, 8))
    together = job.train(*EXPOSE_GRADIENT, "data.seq_len=26", "schedule.global_batch=1", into="a")
    apart = job.train(*EXPOSE_GRADIENT, "data.seq_len=8", "schedule.global_batch=4", into="b")
    assert (counts(together)[2], counts(apart)[2]) == (1, 4)
    assert_agree(together.arrays("mean"), apart.arrays("mean"))


def test_each_epoch_visits_every_example_in_a_new_order_and_a_restart_is_exact(tmp_path):
    records = examples(*range(9, 17))
    job = packed_job(tmp_path, records)
    job.set({"schedule.steps": None, "schedule.epochs": 2, "schedule.global_batch": 1})
    job.set({"schedule.lr": 1e-12})
    whole = job.train(into="whole")
    first, second = whole.log()["train/loss"].reshape(2, 8)
    expected = sorted(losses_alone([record]).mean() for record in records)
    np.testing.assert_allclose([sorted(first), sorted(second)], [expected] * 2, rtol=1e-5)
    assert list(first.argsort()) != list(second.argsort())
    job.train("run.stop_at=5", status=STOPPED)
    assert_same_run(job.train(), whole)


def test_losses_are_counted_and_over_five_percent_need_consent(tmp_path):
    long, late = example(20, 1, prompt=3), example(20, 2, prompt=17)
    few = [*examples(*[4] * 57), long, late, example(4, prompt=5)]
    job = packed_job(tmp_path, few)
    run = job.call("prepare")
    assert "of 60 records: 2 dropped as longer than 16, 1 dropped for want" in run.stdout
    write_records(tmp_path / "train.jsonl", few[1:])
    assert_one_message(job.train(status=REFUSED), "3 of the 59 records", "data.overlong")

    assert job.call("eval", "data.overlong=drop").figures()["tokens"] == 56 * 3
    run = job.call("eval", "data.overlong=cut")
    assert "2 cut as longer than 16 (1 of them emptied and dropped)" in run.stdout
    expected = losses_alone([*few[1:57], {name: values[:17] for name, values in long.items()}])
    assert run.figures()["tokens"] == len(expected)
    assert run.figures()["loss"] == pytest.approx(expected.mean(), rel=1e-5)


def test_data_without_a_trained_token_is_refused(tmp_path):
    job = packed_job(tmp_path, [example(20, prompt=17), {"input_ids": [5]}, {"input_ids": []}])
    run = job.train("data.overlong=cut", status=REFUSED)
    assert_one_message(run, "no example with a target", "1 of them emptied")


def test_a_split_is_by_record_and_keeps_a_conversation_together(tmp_path):
    records = examples(1, 2, 3, 4, 5, 6, 7)
    for later in (3, 4, 6):
        records[later]["continues_conversation"] = True
    job = packed_job(tmp_path, records)
    job.set({"data.valid_files": None})
    run = job.call("prepare", "data.split=2,1,1", ranks=2)
    assert [counts(run, s)[:2] for s in ("training", "validation", "test")] == [
        [2, 3],
        [3, 12],
        [2, 13],
    ]
    assert counts(job.call("prepare"), "validation")[:2] == [2, 13]
    run = job.call("prepare", "data.split=99,1", status=REFUSED)
    assert_one_message(run, "validation data has no example")


def test_weights_are_shares_of_packed_rows(tmp_path):
    job = packed_job(tmp_path, [example(7, 1)] * 4)
    write_records(tmp_path / "other.jsonl", [example(5, 2)] * 3)
    job.set({"data.files": ["train.jsonl", "other.jsonl"], "data.weights": [1, 2]})
    log = job.train().log()
    expected = losses_alone([example(7, 1)] * 2 + [example(5, 2)] * 6)
    assert log["train/loss"][0] == pytest.approx(expected.mean(), rel=1e-5)
    assert (log["train/passes_1"][0], log["train/passes_2"][0]) == (0.5, 2)


def test_mock_examples_are_full_rows_or_of_mixed_lengths(tmp_path):
    job = packed_job(tmp_path, [])
    job.set({"data.seq_len": 256})
    assert job.call("eval", "data.mock=T").figures()["tokens"] == 8 * 256
    # 24 examples of 97 tokens on average, half of them scored; the deviation is about 130.
    tokens = job.call("eval", "data.mock=T", "data.mock_lengths=mixed").figures()["tokens"]
    assert tokens == pytest.approx(24 * 97 / 2, abs=400)


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.overlong=cut", "data.packing=stream"],
        ["data.overlong=cut", "data.mock=T"],
        ["data.mock_lengths=mixed"],
        ["data.reset_attention=T"],
    ],
)
def test_a_key_that_would_do_nothing_is_refused(tmp_path, overrides):
    packed_job(tmp_path, MIXED).refused(*overrides, naming=[overrides[0].split("=")[0]])


@pytest.fixture
def text_job(tmp_path):
    job = packed_job(tmp_path, [])
    model = describe_model(tmp_path / "model", tokenizer="sentencepiece", pad_token_id=END)
    job.set({"model.path": model, "model.init": "random", "data.seq_len": 64})
    return job


def prepared(job, records, *overrides):
    """The ids and the loss mask of each record."""
    write_records(job.folder / "train.jsonl", records)
    run = job.call("prepare", *overrides)
    arrays = read_arrays(job.folder / re.search(r", in (\S+\.h5)", run.stdout)[1])
    columns = (np.split(arrays[name], arrays["offsets"][1:-1]) for name in ("tokens", "loss_mask"))
    return list(zip(*columns, strict=True))


def test_every_form_has_one_start_token_and_one_trained_end_token(text_job):
    plain, *others = prepared(
        text_job,
        [
            {"text": "the fox and the dog"},
            {"prompt": "the fox", "completion": " and the dog"},
            {"prompt": "the fox", "completion": " and the dog</s>"},
            {"text": "the fox and the dog", "train_spans": [[11, 19], [7, 12]]},
            {"text": "the fox and the dog", "train_spans": [[7, 11]]},
            {"text": "the fox", "train_spans": [[0, 7]], "add_special_tokens": False},
            {"text": "<s>the fox</s>"},
            {"prompt": "<s>the", "completion": " fox"},
            {"text": "<s>the fox</s>", "train_spans": [[6, 14]]},
        ],
    )
    assert plain[1].all()
    prompt_ids = others[4][0]
    assert list(plain[0][: len(prompt_ids) + 1]) == [START, *prompt_ids]
    for ids, mask in others[:3]:
        assert list(ids) == list(plain[0])
        assert list(mask) == [i > len(prompt_ids) for i in range(len(ids))]
    assert not others[3][1][-1]
    for ids, mask in [plain, *others[:3], *others[5:]]:
        assert (list(ids).count(START), list(ids).count(END)) == (1, 1)
        assert (ids[0], ids[-1], mask[-1]) == (START, END, 1)


def test_renamed_pairs_train_the_same_tokens_in_a_stream(text_job):
    usual = prepared(text_job, [{"prompt": "the fox", "completion": " and the dog"}] * 9)
    text_job.set({"data.prompt_field": "q", "data.completion_field": "a"})
    text_job.set({"data.packing": "stream", "data.seq_len": 8})
    renamed = prepared(text_job, [{"q": "the fox", "a": " and the dog", "text": "x"}] * 9)
    assert_identical(dict(enumerate(renamed[0])), dict(enumerate(usual[0])))
    assert text_job.call("eval").figures()["tokens"] == 9 * usual[0][1].sum()


RENDER = "train.jsonl rendered.jsonl`"


@pytest.mark.parametrize(
    ("record", "fragment"),
    [
        ({"messages": [], "prompt": "a"}, RENDER),
        ({"conversations": []}, RENDER),
        ({"instruction": "a", "output": "b"}, RENDER),
        ({"prompt": [], "completion": []}, RENDER),
        ({"prompt": "a", "completion": 1}, "'completion' is not a string"),
        ({"text": "é", "train_spans": [[0, 1]]}, "UTF-8 bytes"),
        ({"text": "a", "train_spans": [0, 1]}, "pairs of integers"),
    ],
)
def test_a_bad_record_is_named_by_its_line(text_job, record, fragment):
    (text_job.folder / "train.jsonl").write_text(f'{{"text": "a"}}\n\n{json.dumps(record)}\n')
    assert_one_message(text_job.call("prepare", status=REFUSED), "train.jsonl:3:", fragment)
