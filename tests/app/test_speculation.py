"""Decoding with a speculator gives the model's own text, in fewer passes."""

import re

import numpy as np
import pytest
from harness import FAMILIES, Job, tiny_job, write_ids

from reference import Model, softmax
from test_generate import LETTERS, PROMPT, endless_model, generate, greedy, statistics, talker

TOKENS = 24


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A job whose speculator has learnt some of the text after the prompt, and its base."""
    made = {}

    def find(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            job, model = tiny_job(folder, "speculator"), endless_model(folder, family)
            write_ids(folder / "train.jsonl", [LETTERS.index(letter) for letter in PROMPT * 2])
            job.set({"model.path": model, "schedule.global_batch": 1, "schedule.steps": 40})
            job.set({"speculator.stage1_steps": 0, "speculator.stage2_batch": 1})
            job.set({"speculator.prompt_len": len(PROMPT), "speculator.generate_len": 20})
            job.set({"speculator.temperature": 0.1, "speculator.width": 32, "schedule.lr": 0.3})
            job.set({"generate.prompt": PROMPT, "generate.tokens": TOKENS})
            assert re.search(r'the base continues "TheMillersWheel" with "', job.train().stdout)
            made[family] = job, model
        return made[family]

    return find


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_is_the_references_with_any_tree(trained, family):
    job, model = trained(family)
    expected = greedy(model)
    for keys, device in [([], ""), (["generate.tree=3"], "early"), (["generate.tree=64"], "late")]:
        run = generate(job, *keys, env={"LLMTRAIN_TEST_DEVICE": device})
        assert run.stdout == expected
    assert float(statistics(run)["tokens_per_pass"]) > 1.5
    assert len(statistics(run)["acceptance"].split(",")) == 3
    plain = generate(job, "generate.speculate=F")
    assert (plain.stdout, statistics(plain)["tokens_per_pass"]) == (expected, "1.00")


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("gpt_bigcode", 2, "tensor=2"),
        ("llama", 4, "tensor=2 pipeline=2"),
        ("mixtral", 2, "expert=2 shard=full"),
    ],
)
def test_so_it_is_in_a_layout(trained, family, ranks, layout):
    job, model = trained(family)
    keys = [f"parallel.{word}" for word in layout.split()]
    run = generate(job, *keys, ranks=ranks, env={"LLMTRAIN_TEST_DEVICE": "late"})
    assert run.stdout == greedy(model)
    assert float(statistics(run)["tokens_per_pass"]) > 1.2


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_it_stops_inside_an_accepted_run(trained, count):
    job, model = trained("llama")
    assert generate(job, f"generate.tokens={count}").stdout == greedy(model, count=count)


def test_it_stops_at_an_end_token_inside_an_accepted_run(trained, tmp_path):
    job, model = trained("llama")
    text = greedy(model)
    ended, other = talker(tmp_path)
    ended.set({"run.recipe": "speculator", "speculator.from": job.folder / "runs/job/export"})
    for end in set(text[1:6]):
        (other / "generation_config.json").write_text(f'{{"eos_token_id": {LETTERS.index(end)}}}')
        run = generate(ended, "generate.tree=16")
        assert run.stdout == text[: text.index(end)]


@pytest.mark.parametrize("keys", ["temperature=0.2", "temperature=1 top_k=3 top_p=0.9"])
def test_sampled_text_is_that_of_plain_decoding(trained, keys):
    job, _ = trained("llama")
    for seed in range(3):
        words = [f"run.seed={seed}", *(f"generate.{key}" for key in keys.split())]
        run = generate(job, *words, "generate.tree=32")
        assert run.stdout == generate(job, *words, "generate.speculate=F").stdout
        assert float(statistics(run)["tokens_per_pass"]) > 1


def test_sampled_tokens_have_the_models_distribution(trained):
    """By the rank of each token among those that the model offered at its position."""
    job, model = trained("llama")
    keys = ["generate.temperature=0.5", "generate.top_k=4", "generate.tree=64"]
    run = generate(job, *keys, "generate.tokens=1500")
    assert float(statistics(run)["tokens_per_pass"]) > 1.2
    ids = np.array([LETTERS.index(letter) for letter in PROMPT + run.stdout])
    logits = Model.load(model).logits(ids[:-1])[len(PROMPT) - 1 :]
    order = np.argsort(-logits, axis=1)[:, :4]
    shares = softmax(np.take_along_axis(logits, order, 1) / 0.5)
    counts = (order == ids[len(PROMPT) :, None]).sum(0)
    assert counts.sum() == 1500
    assert np.all(abs(counts - shares.sum(0)) < 4 * np.sqrt((shares * (1 - shares)).sum(0)))


def test_it_reports_repetition_and_the_gain_by_the_clock(trained):
    job, _ = trained("llama")
    run = generate(job, "generate.tokens=200")
    text = PROMPT + run.stdout
    repeats = [text[i - 3 : i + 1] in text[:i] for i in range(len(PROMPT), len(text))]
    assert float(statistics(run)["repeated"]) == pytest.approx(np.mean(repeats), abs=0.0051)
    assert float(statistics(run)["speed_up"]) > 0


def test_speculation_without_a_speculator_is_refused(tmp_path):
    job, model = talker(tmp_path)
    job.refused("generate.speculate=T", command="generate", naming=["no speculator"])
    job.refused("generate.tree=4", "generate.cache=F", command="generate", naming=["the cache"])
    untrained = Job(tmp_path, job.settings | {"run.recipe": "speculator"})
    untrained.refused("generate.tree=4", command="generate", naming=["no speculator"])
    assert generate(untrained).stdout == greedy(model)
