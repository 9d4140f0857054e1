"""Training a speculator: its losses against numpy, its stages, and its files."""

import json
import re
import shutil

import numpy as np
import pytest
from harness import (
    FAMILIES,
    MODELS,
    REFUSED,
    STOPPED,
    assert_agree,
    assert_identical,
    assert_same_run,
    copy_model,
    describe_model,
    random_ids,
    read_config,
    read_tensors,
    tiny_job,
    valid_ids,
    write_ids,
)
from safetensors.numpy import save_file

from reference import Model, Speculator

HEADS, LENGTH = 3, 16
IDS = random_ids(LENGTH + HEADS + 1, seed=3)


@pytest.fixture
def job(tmp_path):
    job = tiny_job(tmp_path, "speculator")
    job.set({"speculator.stage2_batch": 8})
    return job


def one_row_job(folder, family):
    """Its second update starts from the weights of the checkpoint after the first."""
    job = tiny_job(folder, "speculator", family)
    write_ids(folder / "train.jsonl", IDS)
    job.set({"schedule.global_batch": 1, "schedule.steps": 2, "schedule.lr": 0.05})
    job.set({"checkpoint.every": 1, "speculator.stage2_batch": 3, "speculator.prompt_len": 5})
    return job


def series(run, group, what):
    return np.array([run.log()[f"{group}/head_{head + 1}_{what}"][-1] for head in range(HEADS)])


def speculator_of(run, step=None, scale_input=True):
    return Speculator(run.arrays("value", step), HEADS, scale_input)


def greedy_lesson(base, prompt, count):
    """The states that choose each token after the prompt, but for the last few, and the tokens."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(base.logits(ids)[-1].argmax())
    return base.states(ids)[len(prompt) - 1 : -1 - HEADS], np.array(ids[len(prompt) :])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_stage_has_the_references_losses(tmp_path, family):
    run = one_row_job(tmp_path, family).train("speculator.stage1_steps=2")
    states = Model.load(MODELS / family).states(IDS[:LENGTH])
    losses, hits = speculator_of(run, 1).judge(states, IDS[1:])
    np.testing.assert_allclose(series(run, "train", "loss"), losses.mean(1), rtol=1e-5)
    np.testing.assert_allclose(series(run, "train", "accuracy"), hits.mean(1))
    assert run.log()["train/loss"][-1] == pytest.approx(losses.mean(1).sum(), rel=1e-5)
    assert hits.any()


@pytest.mark.parametrize("device", ["", "late"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_second_stage_has_the_references_losses(tmp_path, family, device):
    job = one_row_job(tmp_path, family)
    job.set({"speculator.generate_len": 20, "speculator.stage2_micro_batch": 2})
    job.set({"speculator.tie": False, "speculator.scale_input": False, "speculator.width": 19})
    keys = ["speculator.stage1_steps=0", "speculator.temperature=0"]
    run = job.train(*keys, env={"LLMTRAIN_TEST_DEVICE": device})
    base, speculator = Model.load(MODELS / family), speculator_of(run, 1, scale_input=False)
    lessons = [greedy_lesson(base, prompt, 20) for prompt in IDS[:15].reshape(3, 5)]
    losses = np.hstack([speculator.judge(*lesson)[0] for lesson in lessons])
    np.testing.assert_allclose(series(run, "train", "loss"), losses.mean(1), rtol=1e-5)
    assert run.log()["train/tokens"].tolist() == [60, 120]


def test_only_marked_tokens_are_targets(tmp_path):
    job, marks = one_row_job(tmp_path, "llama"), random_ids(len(IDS), 5, 3) > 0
    write_ids(tmp_path / "train.jsonl", IDS, marks)
    run = job.train("speculator.stage1_steps=2")
    states = Model.load(MODELS / "llama").states(IDS[:LENGTH])
    losses, _ = speculator_of(run, 1).judge(states, IDS[1:])
    sums = [losses[head] @ marks[head + 2 :][:LENGTH] for head in range(HEADS)]
    count = marks[1 : LENGTH + 1].sum()
    np.testing.assert_allclose(series(run, "train", "loss") * count, sums, rtol=1e-5)


def test_validation_scores_every_target_and_measures_acceptance(job):
    job.set({"schedule.steps": 40, "schedule.lr": 0.3, "speculator.stage1_steps": 0})
    run = job.train("speculator.temperature=0")
    base, speculator = Model.load(MODELS / "llama"), speculator_of(run)
    ids = np.array(valid_ids(job))
    states = np.vstack([base.states(ids[i : i + LENGTH]) for i in range(0, len(ids), LENGTH)])
    losses, _ = speculator.judge(states[:-1], np.append(ids[1:], [0] * HEADS))
    expected = [losses[head, : len(ids) - 2 - head].mean() for head in range(HEADS)]
    np.testing.assert_allclose(series(run, "valid", "loss"), expected, rtol=1e-5)
    assert run.log()["valid/perplexity"][-1] == pytest.approx(np.exp(np.mean(expected)), rel=1e-4)
    figures = job.call("eval").figures()
    assert figures["loss"] == pytest.approx(sum(expected), rel=1e-5)
    assert figures["tokens"] == len(ids) - 2

    lessons = [greedy_lesson(base, prompt, 7) for prompt in ids[: 8 * 4].reshape(8, 4)]
    reached = np.hstack([speculator.judge(*each)[1] for each in lessons]).cumprod(0).mean(1)
    assert reached[0] > 0
    before = np.maximum([1, *reached[:-1]], 1e-9)
    np.testing.assert_allclose(series(run, "valid", "acceptance"), reached / before)
    assert run.log()["valid/tokens_per_pass"][-1] == pytest.approx(1 + reached.sum())


def test_the_second_stages_text_follows_its_keys_and_is_new_at_every_update(tmp_path):
    job = one_row_job(tmp_path, "llama")
    job.set({"speculator.stage1_steps": 0, "schedule.lr": 1e-30})

    def losses(*keys):
        return job.train(*keys, into="-".join(["run", *keys])).log()["train/loss"].tolist()

    drawn, greedy = losses(), losses("speculator.temperature=0")
    assert drawn[0] != drawn[1]
    assert greedy[0] == greedy[1] != drawn[0]
    assert losses("speculator.top_k=1") == losses("speculator.top_p=1e-3") == greedy
    assert losses("speculator.stage2_micro_batch=1") == pytest.approx(drawn, rel=1e-6)


def test_the_schedule_has_two_stages(job):
    job.set({"schedule.steps": 140, "schedule.lr": 1e-3, "schedule.global_batch": 1})
    log = job.train("speculator.stage2_batch=1", "run.log_every=70").log()
    assert log["train/stage"].tolist() == [1] * 100 + [2] * 40

    def curve(x, length, peak, floor):
        warmed = 1 - (1 - np.minimum(x / (length // 20), 1)) ** 2
        return np.minimum(
            peak * warmed, floor + (peak - floor) * np.cos(np.pi * x / length / 2) ** 2
        )

    expected = [*curve(np.arange(101), 100, 1e-3, 1e-4), *curve(np.arange(1, 40), 40, 1e-4, 1e-5)]
    np.testing.assert_allclose(log["train/lr"], expected, rtol=1e-9)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_restart_across_the_change_of_stage_is_exact(job, ranks):
    unbroken = job.train(into="unbroken", ranks=ranks)
    assert unbroken.log()["train/stage"].tolist() == [1, 1, 1, 1, 2, 2]
    for step in (3, 4, 5):
        job.train(f"run.stop_at={step}", status=STOPPED, ranks=ranks)
    assert_same_run(job.train(ranks=ranks), unbroken)


def test_it_starts_as_specified_and_says_its_size(job):
    job.set({"schedule.steps": 0, "speculator.width": 400})
    run = job.train("speculator.tie=F", "speculator.heads=2")
    values = run.arrays("value")
    count = sum(array.size for array in values.values())
    width = read_config(MODELS / "llama")["hidden_size"]
    assert count == 2 * (2 * 53 * 400 + 2 * 400) + width * 400 + 400**2
    assert f"2 untied heads of width 400, {count:,} parameters" in run.stdout
    for name, array in values.items():
        if name.startswith("ln"):
            assert np.all(array == name.endswith("weight"))
        else:
            assert array.std() == pytest.approx(0.05, rel=0.03)
    assert not np.allclose(values["emb.0.weight"], values["emb.1.weight"])


@pytest.mark.parametrize("heads", [1, 4])
def test_the_export_is_an_mlp_speculator(job, heads):
    job.set({"model.path": MODELS / "gpt2"})  # whose files are fp32
    run = job.train(f"speculator.heads={heads}", "speculator.width=10", ranks=2)
    config, values = read_config(run.export), run.arrays("value")
    width = read_config(MODELS / "gpt2")["n_embd"]
    wanted = {"model_type": "mlp_speculator", "architectures": ["MLPSpeculatorPreTrainedModel"]}
    wanted |= {"vocab_size": 53, "emb_dim": width, "inner_dim": 10, "n_predict": heads}
    assert config.items() >= (wanted | {"tie_weights": heads > 1, "scale_input": True}).items()
    assert len(config["top_k_tokens_per_head"]) == heads
    expected = {}
    for head in range(heads):
        expected[f"speculator.proj.{head}.weight"] = values[f"proj.{min(head, 1)}.weight"]
        for name in ("emb.{}.weight", "head.{}.weight", "ln.{}.weight", "ln.{}.bias"):
            expected[f"speculator.{name.format(head)}"] = values[name.format(0)].squeeze()
    assert_agree(read_tensors(run.export), expected, 0)


def rewrite(export, folder, change_tensors=dict, **fields):
    folder.mkdir()
    config = {key: value for key, value in read_config(export).items() if "base_model" not in key}
    (folder / "config.json").write_text(json.dumps(config | fields))
    save_file(change_tensors(read_tensors(export)), folder / "model.safetensors")
    return folder


def test_a_warm_start_takes_sizes_and_weights_in_either_spelling(job):
    job.set({"model.path": MODELS / "gpt2"})
    first = job.train("speculator.heads=2", "speculator.width=10", "speculator.scale_input=F")
    values = first.arrays("value")

    def lean(tensors):
        return {name: tensors[f"speculator.{name}"] for name in values}

    loss = job.call("eval").figures()["loss"]
    for index, folder in enumerate(
        [first.export, rewrite(first.export, job.folder / "lean", lean)]
    ):
        keys = [f"speculator.from={folder}", "schedule.steps=0"]
        unsaved = job.call("eval", *keys, into="nowhere")
        assert unsaved.figures()["loss"] == loss
        run = job.train(*keys, into=f"warm{index}", ranks=1 + index)
        assert_identical(run.arrays("value"), values)
        assert read_config(run.export) == read_config(first.export)


def test_a_speculator_for_another_base_is_refused_by_name(job):
    export = shutil.move(job.train().export, job.folder / "stored")
    job.set({"run.dir": "second", "speculator.from": export})
    other = copy_model("llama", job.folder / "tuned", rms_norm_eps=1e-3)
    job.refused(f"model.path={other}", naming=["speculator.from", MODELS / "llama", other])
    job.train(f"model.path={other}", "speculator.allow_other_base=T")
    wider = describe_model(job.folder / "wider", vocab_size=60)
    keys = [f"model.path={wider}", "model.init=random", "speculator.allow_other_base=T"]
    job.refused(*keys, into="third", naming=[MODELS / "llama", "vocab_size 53", "has 60"])


def test_a_faulty_speculator_is_refused(job):
    export = job.train().export
    job.set({"run.dir": "second"})
    job.refused(f"speculator.from={export}", "speculator.heads=2", naming=["says 3"])
    job.refused(f"speculator.from={MODELS / 'llama'}", naming=["holds no speculator"])
    job.refused("speculator.from=absent", naming=["no config.json"])
    for index, (change, fields, naming) in enumerate(
        [
            (dict, {"inner_dim": 7}, "config.json asks for"),
            (dict, {"n_predict": 2}, "has no place"),
            (dict, {"n_predict": 4, "tie_weights": False}, "speculator.emb.3.weight is missing"),
            (lambda t: t | {"speculator.ln.2.bias": t["speculator.ln.2.weight"]}, {}, "differ"),
        ]
    ):
        folder = rewrite(export, job.folder / f"faulty{index}", change, **fields)
        run = job.train(f"speculator.from={folder}", status=REFUSED)
        assert naming in run.stderr


@pytest.mark.parametrize("command", [None, "check"])
@pytest.mark.parametrize(
    ("keys", "naming"),
    [
        ("speculator.stage2_batch=3", ["stage2_batch", "such as 4"]),
        ("speculator.stage2_batch=24", ["20 tokens, too few for 6 prompts"]),
        ("speculator.prompt_len=21 speculator.stage2_batch=4", ["prompt_len", "20 tokens"]),
        ("speculator.generate_len=3", ["generate_len", "at least 4"]),
        ("speculator.stage1_steps=7", ["stage1_steps", "only 6 updates"]),
        (f"model.path={MODELS / 'gpt2'} speculator.generate_len=999", ["positions"]),
        ("data.packing=examples", ["data.packing", "one stream"]),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(job, keys, naming, command):
    job.refused(*keys.split(), command=command, naming=naming)


def test_a_row_needs_the_tokens_that_its_last_heads_predict(job):
    write_ids(job.folder / "train.jsonl", IDS[:-1])
    assert "one row needs 20" in job.train(status=REFUSED).stderr


def test_a_length_in_epochs_divides_into_the_stages(job):
    job.set({"schedule.steps": None, "schedule.epochs": 3})
    assert job.train().log()["train/stage"].tolist() == [1] * 5 + [2] * 2
    run = job.train("speculator.stage1_steps=8", into="new", status=REFUSED)
    assert "only 7 updates" in run.stderr


def test_the_defaults_fit_a_short_model(job):
    job.set({f"speculator.{key}": None for key in ("prompt_len", "generate_len", "stage2_batch")})
    run = job.train(f"model.path={MODELS / 'gpt2'}")
    assert re.search(r"step 6 .*head_3_accuracy=", run.stdout)
