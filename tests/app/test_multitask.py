"""The multitask recipe: its records, its losses by task, and a tasks file that changes."""

import json
import re
import shutil

import numpy as np
import pytest
from harness import (
    MODELS,
    RECIPES,
    REFUSED,
    ROOT,
    STOPPED,
    TOKENIZERS,
    assert_agree,
    assert_identical,
    assert_same_run,
    llmtrain,
    read_tensors,
    write_records,
)

from tasks import LOSSES, letters, task_losses, task_records, tasks_job, write_tasks

COPY = {"prompt": 7, "segments": [{"field": "given"}, {"field": "again", "predict": "all"}]}
ONLY_COPIES = {name: {"weight": 0} for name in LOSSES} | {"copy": COPY, "sources": {"own.jsonl": 1}}


@pytest.fixture
def job(tmp_path):
    random = np.random.default_rng(3)
    texts = [letters(random, 2, 9) for _ in range(40)]
    write_records(tmp_path / "own.jsonl", ({"given": text, "again": text} for text in texts))
    return tasks_job(tmp_path)


def test_every_task_learns_and_has_its_loss(job):
    run = job.train("schedule.steps=60", "validation.every=1", "schedule.lr=0.1")
    assert task_losses(run, "train").keys() == set(LOSSES)
    for name, values in task_losses(run, "valid").items():
        assert values[-1] < 0.75 * values[0], name
    assert f"task_loss_qa={task_losses(run, 'valid')['qa'][-1]:.4g}" in job.call("eval").stdout
    assert re.search(r"^step 60 .* task_loss_lm=", run.stdout, re.MULTILINE)


def test_a_loss_by_task_is_the_loss_of_that_task_alone(job):
    together = task_losses(job.train("schedule.steps=0"), "valid")
    for kind, name in [("sum", "summarization"), ("qa", "qa")]:
        records = [record for record in task_records(6, seed=2) if record["task"] == kind]
        write_records(job.folder / "one.jsonl", records)
        alone = job.call("eval", "data.valid_files=one.jsonl").figures()["loss"]
        assert alone == pytest.approx(together[name][0], rel=1e-5)


def test_packed_and_unpacked_losses_agree(job):
    """Two of these examples never fit the short row, and all fit the long one."""
    records = [{"task": "lm", "text": c * 3 + "ab cd" * 6} for c in "abcdefgh"]
    write_records(job.folder / "valid.jsonl", records)
    short, long = (job.call("eval", f"data.seq_len={n}").figures() for n in (40, 400))
    assert long == pytest.approx(short, rel=1e-5)


def test_masks_are_drawn_again_in_every_pass(job):
    write_records(job.folder / "train.jsonl", [{"text": "abcdefgh " * 4}])
    run = job.train("schedule.global_batch=1", "schedule.lr=1e-30")
    assert len(set(run.log()["train/loss"])) > 3


def test_weights_set_the_share_of_rows(job):
    def shares(*overrides):
        found = re.findall(r"task (\w+): ([\d.]+)%", job.call("prepare", *overrides).stdout)
        return {name: float(share) for name, share in found}

    plain = shares()
    write_tasks(job, {"qa": {"weight": 3}, "lm": {"weight": 0}})
    weighted = shares()
    assert "lm" not in weighted
    assert weighted["qa"] / weighted["mlm"] == pytest.approx(3 * plain["qa"] / plain["mlm"], 0.02)
    write_tasks(job, {"copy": COPY, "sources": {"own.jsonl": 3}})
    assert shares("data.files=train.jsonl,own.jsonl", "data.weights=1,1")["copy"] == 75


def test_a_task_that_no_record_fits_is_pointed_out(job):
    segments = [{"field": "english"}, {"field": "chinese", "predict": "all"}]
    for records, is_noted in (("mt", False), ("MT", True)):
        write_tasks(job, {"own": {"prompt": 3, "records": records, "segments": segments}})
        assert ("the task own gets no rows" in job.call("prepare").stdout) == is_noted


def test_ids_rename_tasks_and_change_no_training(job):
    expected = job.train(into="plain")
    write_tasks(job, {"causal": 1, "masked": 0})
    run = job.train()
    assert_identical(run.state(), expected.state())
    wanted = task_losses(expected, "train")
    assert_identical(task_losses(run, "train"), {"causal": wanted["lm"], "masked": wanted["mlm"]})


def test_held_out_examples_come_from_all_of_a_sorted_file(job):
    records = sorted(task_records(150, seed=1), key=lambda record: record["task"])
    write_records(job.folder / "train.jsonl", records)
    job.set({"data.valid_files": None, "data.split": [9, 1]})
    assert task_losses(job.train("schedule.steps=0"), "valid").keys() == set(LOSSES)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_running_job_follows_the_file_and_a_restart_repeats_it(job, ranks):
    write_tasks(job, {})
    job.set({"schedule.steps": 100_000, "validation.every": 0})
    job.train("run.stop_at=2", ranks=ranks, status=STOPPED)
    file = job.folder / "tasks.json"
    with job.start(ranks=ranks) as process:
        process.wait_for_output("step 4 ")
        for text, warning in [
            ('{"copy": {"pro', "tasks.json:1: not valid JSON"),
            ('{"sources": {"absent.jsonl": 1}}', "no file matches 'absent.jsonl'"),
            (json.dumps(ONLY_COPIES | {"sources": {}}), "has the weight 0"),
        ]:
            file.write_text(text)
            process.wait_for_output(warning)
        file.write_text(json.dumps(ONLY_COPIES))
        process.wait_for_output("task_loss_copy=")
        file.unlink()
        process.wait_for_output("tasks.json: ")
        (process.run_folder / "stop").touch()
        first = process.finish(STOPPED)

    changed_after = json.loads((first.path / "task-changes.json").read_text())[1]["after_update"]
    losses = task_losses(first, "train")
    assert np.isnan(losses["copy"][:changed_after]).all()
    assert losses["copy"][changed_after:] == pytest.approx(
        first.log()["train/loss"][changed_after:]
    )

    # As after a crash: only the early checkpoint is left, and the file says something else by now.
    last = first.saved_steps()[-1]
    shutil.copytree(first.path, job.folder / "again")
    (job.folder / "again/checkpoints" / first.checkpoint().name).unlink()
    file.write_text("{")
    assert_same_run(
        job.train(f"run.stop_at={last}", ranks=ranks, into="again", status=STOPPED), first
    )


def change_after_two_updates(job, into):
    write_tasks(job, {})
    job.train("run.stop_at=2", into=into, status=STOPPED)
    write_tasks(job, {"copy": COPY, "lm": {"weight": 0.5}, "sources": {"own.jsonl": 4}})


def test_a_restart_after_a_change_is_exact(job):
    change_after_two_updates(job, "unbroken")
    expected = job.train(into="unbroken")
    change_after_two_updates(job, "broken")
    job.train("run.stop_at=4", into="broken", status=STOPPED)
    assert_same_run(job.train(into="broken"), expected)


def test_an_added_source_that_has_changed_stops_a_restart_unless_that_is_allowed(job):
    change_after_two_updates(job, "run")
    job.train("run.stop_at=4", into="run", status=STOPPED)
    write_records(job.folder / "own.jsonl", [{"given": "a", "again": "b"}])
    refused = job.train(into="run", status=REFUSED)
    assert "own.jsonl: has changed" in refused.stderr
    assert job.train("run.allow_change=multitask.tasks", into="run").printed_steps() == [5, 6]


def test_switching_a_task_off_and_on_repeats_no_example_early(job):
    """With one row an update and no learning, a loss tells which row it was."""
    records = [{"passage": "a" * 20, "abstract": "b" * (1 + n)} for n in range(8)]
    write_records(job.folder / "train.jsonl", records)
    job.set({"schedule.global_batch": 1, "schedule.lr": 1e-30, "schedule.steps": 10})
    for stop, factor in [(3, 1), (5, 0)]:
        write_tasks(
            job, {"copy": COPY, "sources": {"train.jsonl": factor, "own.jsonl": 1 - factor}}
        )
        job.train(f"run.stop_at={stop}", "data.overlong=drop", status=STOPPED)
    write_tasks(job, {})
    losses = task_losses(job.train("data.overlong=drop"), "train")["summarization"]
    assert np.isnan(losses).tolist() == [False] * 3 + [True] * 2 + [False] * 5
    assert len(set(losses[~np.isnan(losses)])) == 8


def test_bad_and_over_long_records_are_reported_and_counted(job):
    file = job.folder / "train.jsonl"
    good = file.read_text()
    bad = [
        {"task": "sum", "passage": "a"},
        {"task": "poem", "text": "a" * 40},
        {"task": "qa", "passage": "a", "question_list": ["a", "b"], "answer_list": ["c"]},
        {"task": "mt", "english": "a" * 42 + "\t", "chinese": "b"},
    ]
    file.write_text(good * 2 + "".join(json.dumps(record) + "\n" for record in bad) + '{"text": \n')
    output = job.call("prepare").stdout
    assert "of 165 records, 4 dropped as bad and 1 as longer than 48" in output
    assert "train.jsonl:161: the record lacks the fields of a task" in output
    assert "train.jsonl:164: the record is longer than a row" in output
    assert "1 characters of train.jsonl have no token" in output

    file.write_text(good + "not JSON\n" * 5)
    refused = job.train(status=REFUSED)
    assert "5 of the 85 records" in refused.stderr
    assert "train.jsonl:81: the record is not valid JSON" in refused.stdout
    job.train("data.overlong=drop")


def test_files_as_people_save_them_give_the_same_run(job):
    write_tasks(job, {"qa": {"weight": 2}})
    expected = job.train(into="clean")
    for name in ("letters.txt", "train.jsonl", "tasks.json"):
        file = job.folder / name
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert_same_run(job.train(), expected)


def test_plain_text_trains_a_model_from_sizes_with_any_tokenizer(job):
    (job.folder / "text.txt").write_text("It is a truth universally acknowledged. " * 300)
    job.set({"model.path": None, "model.width": 16, "model.heads": 2, "model.layers": 1})
    job.set({"model.tokenizer": TOKENIZERS / "byte-level", "data.seq_len": 96})
    run = job.train("data.files=text.txt", "data.valid_files=")
    assert task_losses(run, "train").keys() == {"lm", "mlm"}
    assert (run.export / "tokenizer.json").exists()


def test_an_export_is_read_back_with_its_vocabulary(job):
    job.set({"model.init": "random"})
    run = job.train()
    tensors = read_tensors(run.export)
    assert_identical(
        {"": tensors["lm_head.weight"]}, {"": tensors["cpmant.input_embedding.weight"][:53]}
    )
    job.set({"model.path": run.export, "model.init": None, "model.tokenizer": None})
    again = job.train("schedule.steps=0", into="again")
    assert_agree(again.arrays("value"), run.arrays("value"), 1e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_narrow_types_follow(job, precision):
    job.set({"model.path": None, "model.width": 32, "model.heads": 2, "model.layers": 2})
    job.set({"data.seq_len": 80})
    expected = job.train(into="fp32").log()["train/loss"]
    run = job.train(
        f"run.precision={precision}", "memory.offload=all", "parallel.shard=full", ranks=2
    )
    np.testing.assert_allclose(run.log()["train/loss"], expected, rtol=2**-6)


def test_mock_rows_are_full_and_half_predicted(job):
    job.set({"data.files": None, "data.valid_files": None, "model.tokenizer": None})
    run = job.train("data.mock=T")
    assert run.log()["train/tokens"][0] == 7 * 48
    assert len(task_losses(run, "train")) == 4
    assert job.call("eval", "data.mock=T").figures()["tokens"] == 8 * 24


@pytest.mark.parametrize("other", RECIPES)
def test_the_other_recipes_refuse_the_model_by_name(job, other):
    job.refused(f"run.recipe={other}", naming=["family cpmant", "'multitask'"])


@pytest.mark.parametrize(
    ("override", "naming"),
    [
        (f"model.path={MODELS}/llama", "family llama"),
        ("multitask.tasks=absent.json", "absent.json"),
        ("multitask.tasks=letters.txt", "letters.txt:1: not valid JSON"),
        ("multitask.tasks=lost.json", "no file matches 'absent.jsonl'"),
        ("data.seq_len=4", "an example needs 5 tokens"),
        ("data.packing=stream", "packs whole examples"),
        ("schedule.warmup_steps=0", "'noam' needs a warm-up"),
        ("model.path=weights.pt", "scripts/convert.py weights.pt OUTPUT_FOLDER"),
    ],
)
def test_a_bad_deck_is_refused(job, override, naming):
    (job.folder / "weights.pt").write_text("PK")
    (job.folder / "lost.json").write_text('{"sources": {"absent.jsonl": 1}}')
    job.refused(override, naming=[naming])
    job.refused(override, command="check", naming=[naming])


def test_generate_refuses_the_model_by_name(job):
    job.refused("generate.prompt=a", command="generate", naming=["cpmant"])


def test_the_large_deck_fits_eight_gpus(job):
    deck = ROOT / "inputs/multitask-cpm-ant-plus-10b.in"
    paths = ["model.tokenizer=letters.txt", "data.files=train.jsonl"]
    paths += [f"model.path={ROOT}/inputs/shapes/cpm-ant-plus-10b.json"]
    paths += [f"multitask.tasks={ROOT}/inputs/multitask-tasks.json"]
    run = llmtrain("check", deck, *paths, "--ranks", 8, "--gpu-gib", 80, cwd=job.folder)
    assert "9,620,422,656 parameters" in run.stdout
    assert "peak 2.236e-03" in run.stdout


def test_a_factor_does_not_revive_a_source_that_the_deck_weights_zero(job):
    write_tasks(job, {"copy": COPY, "sources": {"own.jsonl": 1}})
    both = ["data.files=train.jsonl,own.jsonl"]
    assert "task copy: " in job.call("prepare", *both).stdout
    assert "the task copy gets no rows" in job.call("prepare", *both, "data.weights=1,0").stdout


def test_a_prepared_dataset_serves_only_its_kind_of_recipe(job):
    for_text = ["run.recipe=pretrain", f"model.path={MODELS / 'llama'}"]
    for_tasks = ["run.recipe=multitask"]
    write_records(job.folder / "texts.jsonl", [{"text": "ab cd " * 12}] * 40)
    job.set({"data.files": "texts.jsonl", "data.valid_files": None, "data.split": 1})
    for maker, reader, cause in [(for_tasks, for_text, "was"), (for_text, for_tasks, "was not")]:
        dataset = re.search(r"^texts.jsonl: .* in (\S+)", job.call("prepare", *maker).stdout, re.M)
        refused = job.call("prepare", *reader, f"data.files={dataset[1]}", status=REFUSED)
        assert f"{cause} prepared for the multitask recipe" in refused.stderr
