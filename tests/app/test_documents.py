"""The end-of-document options, against a reference that sees each document alone."""

import numpy as np
import pytest
from harness import (
    EXPOSE_GRADIENT,
    FAMILIES,
    MODELS,
    assert_agree,
    random_ids,
    tiny_job,
    write_ids,
)

from reference import Model

END = 2  # of the tiny models
ROW = 16
ISOLATE = {f"data.{key}": True for key in ("reset_positions", "reset_attention", "mask_end_loss")}


def documents(*lengths, seed=0):
    """Each ends with the end token, which the length includes."""
    return [np.append(3 + random_ids(n - 1, seed + i, 50), END) for i, n in enumerate(lengths)]


# End tokens come first in a row, last in it and twice running; one document outlasts a row.
IDS = np.concatenate(documents(5, 11, 1, 1, 7, 24, 3, 9, 4))


def losses_unpacked(model, ids, end=END):
    """The loss at each input, where every piece of a document in a row is run by itself."""
    cuts = sorted({*range(0, len(ids) - 1, ROW), *np.flatnonzero(ids[:-1] == end) + 1})
    ends = [*cuts[1:], len(ids) - 1]
    pieces = [ids[first : last + 1] for first, last in zip(cuts, ends, strict=True)]
    return np.concatenate([model.token_losses(piece, ROW) for piece in pieces])


def packed_job(folder, family="llama", ids=IDS):
    """One update of all four rows in one micro-batch."""
    job = tiny_job(folder, "pretrain", family)
    write_ids(folder / "train.jsonl", ids)
    write_ids(folder / "valid.jsonl", ids)
    job.set({"schedule.steps": 1, "schedule.micro_batch": 4, "model.dropout": 0})
    return job


def scored(job, *overrides, **options):
    return job.call("eval", *overrides, **options).figures()


@pytest.mark.parametrize("env", [{}, {"LLMTRAIN_TEST_DEVICE": "late"}], ids=["cpu", "late"])
@pytest.mark.parametrize("family", FAMILIES)
def test_isolated_documents_lose_what_they_would_alone(tmp_path, family, env):
    job = packed_job(tmp_path, family)
    job.set(ISOLATE)
    expected = losses_unpacked(Model.load(MODELS / family), IDS)[IDS[:-1] != END]
    figures = scored(job, env=env)
    assert figures["tokens"] == len(expected)
    assert figures["loss"] == pytest.approx(expected.mean(), rel=1e-5)
    assert job.train(env=env).log()["train/loss"] == pytest.approx([expected.mean()], rel=1e-5)


def test_a_document_is_blind_to_the_tokens_of_the_others(tmp_path):
    job = packed_job(tmp_path, "gpt2")
    job.set(ISOLATE)
    third = np.repeat([False, False, True, False], [3, 4, 6, 4])
    runs = []
    for seed in (0, 10):
        ids = np.concatenate(documents(3, 4, 6, 4, seed=seed))
        ids[third] = documents(6)[0]
        write_ids(tmp_path / "train.jsonl", ids, third)
        runs.append(job.train(*EXPOSE_GRADIENT, into=f"run{seed}"))
    assert runs[0].log()["train/loss"] == runs[1].log()["train/loss"]
    assert_agree(runs[0].arrays("mean"), runs[1].arrays("mean"), 1e-6)


def test_each_option_works_alone(tmp_path):
    job, model = packed_job(tmp_path), Model.load(MODELS / "llama")
    packed = model.token_losses(IDS, ROW)
    masked = scored(job, "data.mask_end_loss=T")["loss"]
    assert masked == pytest.approx(packed[IDS[:-1] != END].mean(), rel=1e-5)
    # Rotary attention sees only distances, so it needs no new positions once it stays inside.
    inside = scored(job, "data.reset_attention=T")["loss"]
    assert inside == pytest.approx(losses_unpacked(model, IDS).mean(), rel=1e-5)
    renumbered = scored(job, "data.reset_positions=T")["loss"]
    for other in (packed.mean(), inside):
        assert renumbered != pytest.approx(other, rel=1e-4)


def test_the_deck_may_name_the_end_token(tmp_path):
    ids = np.where(IDS == END, 1, IDS)
    job = packed_job(tmp_path, ids=ids)
    job.set(ISOLATE)
    assert "warning: valid.jsonl ends with the id 1" in job.call("eval").stdout
    run = job.call("eval", "data.end_token=1")
    expected = losses_unpacked(Model.load(MODELS / "llama"), ids, end=1)[ids[:-1] != 1]
    assert run.figures()["loss"] == pytest.approx(expected.mean(), rel=1e-5)
    assert "warning" not in run.stdout
