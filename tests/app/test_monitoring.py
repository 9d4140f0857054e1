"""What a run says about its tensors, its time, its ranks and its faults."""

import json
import re
import socket

import numpy as np
import pytest
from harness import (
    EXPOSE_GRADIENT,
    FAILED,
    MODELS,
    STOPPED,
    assert_identical,
    assert_one_message,
    copy_model,
    random_ids,
    read_tensors,
    write_ids,
)
from safetensors.numpy import save_file

PHASES = ["data", "weights", "forward", "head", "backward", "optimizer"]
POISON = 52


def assert_statistics_of_checkpoint(run, tolerance=1e-5):
    """The newest checkpoint must expose its gradient."""
    log, gradients = run.log(), run.arrays("mean")
    expected = {}
    for name, gradient in gradients.items():
        value, gradient = run.arrays("value")[name].astype(float), gradient.astype(float)
        expected |= {
            f"{name}.min": (value.min(), 0),
            f"{name}.max": (value.max(), 0),
            f"{name}.mean": (value.mean(), value.std()),
            f"{name}.std": (value.std(ddof=1), 0),
            f"{name}.grad_mean": (gradient.mean(), gradient.std()),
            f"{name}.grad_std": (gradient.std(ddof=1), 0),
            f"{name}.grad_norm": (np.linalg.norm(gradient), 0),
        }
    assert {name[8:] for name in log if name.startswith("tensors/")} == {"step", *expected}
    for name, (value, scale) in expected.items():
        close = pytest.approx(value, rel=tolerance, abs=tolerance * scale)
        assert log[f"tensors/{name}"][-1] == close, name


def test_statistics_are_those_of_each_tensor_and_its_gradient(each_job):
    run = each_job.train("log.tensors_every=3", *EXPOSE_GRADIENT, ranks=3)
    assert list(run.log()["tensors/step"]) == [3, 6]
    assert_statistics_of_checkpoint(run)


@pytest.mark.parametrize(
    "layout", ["parallel.tensor=2", "parallel.pipeline=2", "parallel.shard=none"]
)
def test_statistics_cover_whole_tensors_in_any_layout(job, layout):
    job.set({"run.recipe": "pretrain", "log.tensors_every": 6})
    run = job.train(layout, *EXPOSE_GRADIENT, ranks=2, env={"LLMTRAIN_TEST_DEVICE": "late"})
    assert_statistics_of_checkpoint(run)


def test_logged_gradients_are_neither_scaled_nor_clipped_nor_orthogonalised(job):
    job.set({"run.recipe": "pretrain", "log.tensors_every": 1, "schedule.steps": 1})
    plain = job.train(*EXPOSE_GRADIENT, into="plain").log()
    log = job.train("run.precision=fp16", "optimizer.clip=1e-3", "optimizer.kind=muon").log()
    assert log["train/loss_scale"][0] > 1000
    for name in (name for name in plain if name.endswith(".grad_std")):
        assert log[name] == pytest.approx(plain[name], rel=0.02)
        mean = name.replace("_std", "_mean")
        assert log[mean] == pytest.approx(plain[mean], abs=0.02 * plain[name][0])


def test_watching_changes_no_result(each_job):
    watched = each_job.train("log.tensors_every=1", "log.profile_at=2", into="watched")
    assert_identical(watched.state(), each_job.train("log.tensors_every=0").state())


@pytest.mark.parametrize("device", ["", "late"])
def test_the_phases_lie_within_their_update(each_job, recipe, device):
    log = each_job.train(env={"LLMTRAIN_TEST_DEVICE": device}).log()
    phases = {name.removeprefix("train/seconds_in_") for name in log if "seconds_in_" in name}
    expected = {*PHASES, "generation"} - {"backward"} if recipe == "speculator" else set(PHASES)
    assert phases == expected
    for phase in phases:
        assert np.nanmin(log[f"train/seconds_in_{phase}"]) > 0
        assert np.nanmin(log[f"train/memory_gib_{phase}"]) > 0.001
    seconds = np.nansum([log[f"train/seconds_in_{phase}"] for phase in phases], axis=0)
    assert (seconds <= log["train/seconds"]).all()
    if recipe == "speculator":
        assert list(np.isnan(log["train/seconds_in_forward"])) == list(log["train/stage"] == 2)


def test_fill_and_target_ratio_count_tokens_and_targets(job):
    write_ids(job.folder / "train.jsonl", random_ids(13), scored=np.arange(13) >= 9)
    job.set({"run.recipe": "lora", "data.packing": "examples", "schedule.global_batch": 1})
    job.set({"data.valid_files": "train.jsonl"})
    log = job.train().log()
    assert list(log["train/fill"]) == list(np.diff(log["train/tokens"], prepend=0) / 16)
    assert log["train/fill"].max() < 1
    assert set(log["train/target_ratio"]) == {4 / 16}


def test_restarts_are_logged(job):
    job.train("run.stop_at=2", status=STOPPED)
    job.train("run.stop_at=5", ranks=2, status=STOPPED)
    log = job.train().log()
    assert (list(log["restarts/step"]), list(log["restarts/ranks"])) == ([2, 5], [2, 1])


# Faults


def poison(job, what="loss"):
    """Spoils the loss, or only the gradient, of one row in a pass of 24."""
    model = copy_model(
        "llama", job.folder / "poisoned", tie_word_embeddings=False, rms_norm_eps=1e-36
    )
    tensors = read_tensors(MODELS / "llama")
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].copy())
    # Zeros at the start of a row pass through every norm, and each magnifies their gradient.
    tensors["model.embed_tokens.weight"][POISON] = np.nan if what == "loss" else 0
    for name in (name for name in tensors if name.endswith(".bias")):
        tensors[name][:] = 0
    for file in model.glob("model*.safetensors*"):
        file.unlink()
    save_file(tensors, model / "model.safetensors")
    write_ids(job.folder / "valid.jsonl", random_ids(40, vocabulary=POISON))
    ids = random_ids(16 * 24 + 1, vocabulary=POISON)
    ids[16 * 7] = POISON
    write_ids(job.folder / "train.jsonl", ids)
    job.set({"model.path": model, "run.recipe": "lora", "data.packing": "stream"})
    job.set({"lora.targets": ["q_proj", "embed_tokens"]})


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_lone_fault_names_its_rank_and_is_skipped(job, what):
    poison(job, what)
    # With a row to each update, the log tells when the poisoned one is drawn.
    alone = job.train("schedule.global_batch=1", "schedule.steps=24", into="rows").log()
    (drawn,) = np.flatnonzero(np.isnan(alone["train/loss"]))
    step, rank = drawn // 4 + 1, drawn % 4
    assert step > 1 and rank > 0

    run = job.train("checkpoint.every=1", "checkpoint.keep=9", "parallel.tensor=1", ranks=4)
    place = re.escape(f"rank {rank} ({socket.gethostname()})")
    assert re.search(f"update {step}: the {what}.* is not finite on {place}; a second", run.stdout)
    expected = np.where(np.arange(1, 7) == step, rank, np.nan)
    np.testing.assert_array_equal(run.log()["train/nonfinite_rank"], expected)
    assert run.printed_steps() == [n for n in range(1, 7) if n != step]
    assert_identical(run.state(step), run.state(step - 1))
    assert all(np.isfinite(values).all() for values in run.state().values())


def test_repeated_faults_end_the_job_whatever_the_restarts(job):
    poison(job)
    job.set({"schedule.steps": 24, "checkpoint.every": 1})
    job.train("run.stop_at=12", status=STOPPED)
    run = job.train(status=FAILED)
    assert_one_message(run, "not finite on rank 0", "3 of the last", "optimizer.nonfinite_limit")
    assert 12 <= run.saved_steps()[-1] < 18
    assert all(np.isfinite(values).all() for values in run.state().values())
    finished = job.train("optimizer.nonfinite_limit=5")
    assert np.isfinite(finished.log()["train/nonfinite_rank"]).sum() == 4


def test_an_infinite_loss_is_not_applied_though_its_gradient_is_finite(job):
    model = copy_model("gpt2", job.folder / "steep", tie_word_embeddings=False)
    tensors = read_tensors(MODELS / "gpt2")
    # The logits are constant, and that of one token is so low that a few of its losses overflow.
    tensors["transformer.ln_f.weight"][:] = 0
    tensors["transformer.ln_f.bias"][:] = np.eye(len(tensors["transformer.ln_f.bias"]))[0]
    tensors["lm_head.weight"] = np.zeros_like(tensors["transformer.wte.weight"])
    tensors["lm_head.weight"][POISON, 0] = -3e38
    save_file(tensors, model / "model.safetensors")
    write_ids(job.folder / "train.jsonl", [POISON] * 161)
    job.set({"model.path": model, "run.recipe": "lora", "data.packing": "stream"})
    assert_one_message(job.train(status=FAILED), "update 1: the loss is not finite on rank 0")


def test_a_gradient_that_is_not_finite_names_its_tensor(job):
    model = copy_model("gpt2", job.folder / "steep")
    tensors = read_tensors(MODELS / "gpt2")
    tensors["transformer.ln_f.weight"] *= 1e25
    save_file(tensors, model / "model.safetensors")
    job.set({"model.path": model, "run.recipe": "pretrain"})
    run = job.train(ranks=2, status=FAILED)
    assert re.match(r"update 1: the gradient of \S+ is not finite on rank \d \(", run.stderr)
    assert not run.saved_steps()


# The profile


def spans_by_track(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    names = {(e["name"], e["pid"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    tracks = {}
    for event in (event for event in events if event["ph"] == "X"):
        rank = names["process_name", event["pid"], 0].split(" (")[0]
        track = names["thread_name", event["pid"], event["tid"]]
        tracks.setdefault((rank, track), []).append(event)
    return tracks


@pytest.mark.parametrize(("device", "titles"), [("", ["compute"]), ("late", ["compute", "host"])])
def test_a_profile_holds_its_window_in_spans_that_nest(job, device, titles):
    window = ("log.profile_at=3", "log.profile_updates=2", "log.profile_ranks=0,5")
    run = job.train(*window, ranks=3, env={"LLMTRAIN_TEST_DEVICE": device})
    assert "the profile takes rank 2 for any higher" in run.stdout
    tracks = spans_by_track(run.path / "profile.json")
    assert set(tracks) == {(rank, title) for rank in ("rank 0", "rank 2") for title in titles}
    for spans in tracks.values():
        named = {
            kind: {s["name"] for s in spans if s["cat"] == kind} for kind in ("update", "phase")
        }
        assert named == {"update": {"update 3", "update 4"}, "phase": set(PHASES)}
        assert {"GateAdamW", "Communication"} < {span["name"] for span in spans}
        ends = [np.inf]
        for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
            assert span["ts"] >= 0 and span["dur"] >= 0
            while ends[-1] <= span["ts"]:
                ends.pop()
            assert span["ts"] + span["dur"] <= ends[-1]
            ends.append(span["ts"] + span["dur"])


def test_a_benchmark_leaves_its_profile_in_the_working_folder(job):
    run = job.train("run.benchmark=T", "log.profile_at=6")
    assert len(spans_by_track(job.folder / "profile.json")) == 1
    assert not run.path.exists()


def test_a_profile_after_the_last_update_is_refused(job):
    job.call("prepare")
    job.refused("log.profile_at=7", naming=["log.profile_at", "only 6 updates"])
