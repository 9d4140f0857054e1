"""Muon's steps, against NumPy."""

import numpy as np
import pytest
from harness import (
    EXPOSE_GRADIENT,
    STOPPED,
    as_stored,
    assert_agree,
    assert_same_run,
    read_config,
    read_tensors,
    tiny_job,
)


@pytest.fixture
def job(tmp_path):
    job = tiny_job(tmp_path, "pretrain")
    job.set({"optimizer.kind": "muon"})
    return job


def orthogonalised(matrix):
    """The iteration acts on each singular value alone."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * np.sqrt(max(matrix.shape)) * (left * values) @ right


@pytest.mark.parametrize("ranks", [1, 3])
def test_each_projection_takes_an_orthogonalised_nesterov_step(job, ranks):
    momentum, decay, clip = 0.6, 0.3, 0.05
    job.set({"optimizer.momentum": momentum, "optimizer.weight_decay": decay})
    run = job.train(f"optimizer.clip={clip}", "checkpoint.keep_every=1", ranks=ranks)
    config, rate = read_config(run.export), run.log()["train/lr"][2]
    matrices = run.arrays("mean").keys() - run.arrays("variance").keys()
    assert len(matrices) == 8

    def projections(group, step):
        arrays = run.arrays(group, step)
        return as_stored({name: arrays[name].astype(float) for name in matrices}, config)

    steps, expected = {}, {}
    for name, mean in projections("mean", 3).items():
        gradient = (mean - momentum * projections("mean", 2)[name]) / (1 - momentum)
        before = projections("value", 2)[name]
        steps[name] = ((1 - rate * decay) * before - projections("value", 3)[name]) / rate
        expected[name] = orthogonalised(momentum * mean + (1 - momentum) * gradient)
    assert_agree(steps, expected)


def test_the_momentum_starts_from_the_gradient_and_the_rest_is_adamws(job):
    job.set({"schedule.steps": 1})
    muon = job.train(*EXPOSE_GRADIENT, "optimizer.momentum=0")
    adamw = job.train(*EXPOSE_GRADIENT, "optimizer.kind=adamw", into="adamw")
    assert_agree(muon.arrays("mean"), adamw.arrays("mean"), 0)
    rest = muon.arrays("variance").keys()
    assert_agree(*({name: run.arrays("value")[name] for name in rest} for run in (muon, adamw)), 0)


@pytest.mark.parametrize("settings", [[], ["run.precision=fp16", "optimizer.moments=bf16"]])
def test_a_restart_is_exact(job, settings):
    job.train(*settings, "run.stop_at=3", status=STOPPED)
    assert_same_run(job.train(*settings), job.train(*settings, into="unbroken"))


def test_a_sparse_model_keeps_its_zeros(job):
    sparse = tiny_job(job.folder, "maskllm").train("schedule.steps=0", into="sparse").export
    job.set({"model.path": sparse})
    before, after = read_tensors(sparse), read_tensors(job.train().export)
    for name in (name for name in before if "_proj" in name):
        assert np.array_equal(after[name] == 0, before[name] == 0)
        assert not np.array_equal(after[name], before[name])


def test_it_is_refused_where_it_would_do_nothing(job):
    job.refused("run.recipe=maskllm", naming=["Muon trains weight matrices"])
    job.refused("optimizer.kind=adamw", "optimizer.momentum=0.5", naming=["only Muon has it"])
