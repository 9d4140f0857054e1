"""Recomputation, offload and overlap change no bit, and the plan tells the truth."""

import re

import pytest
from harness import (
    FINISHED,
    ROOT,
    STOPPED,
    assert_agree,
    assert_same_losses,
    assert_same_run,
    describe_model,
)

UNITS = {"MiB": 2**20, "GiB": 2**30}


@pytest.fixture
def deep_job(each_job):
    """More layers than offload keeps on the device, several micro-batches, and dropout."""
    model = describe_model(each_job.folder / "deep", num_hidden_layers=6, attention_bias=True)
    each_job.set({"model.path": model, "model.init": "random", "model.dropout": 0.1})
    each_job.set({"schedule.steps": 3, "schedule.global_batch": 5, "schedule.micro_batch": 2})
    return each_job


def rehearse(job, pace, *overrides, **options):
    into = "-".join([pace, *overrides]).replace("=", "-")
    run = job.train(*overrides, into=into, env={"LLMTRAIN_TEST_DEVICE": pace}, **options)
    assert "rehearsing a GPU" in run.stdout
    return run


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_recomputation_and_offload_change_no_bit(deep_job, precision):
    deep_job.set({"run.precision": precision})
    plain = rehearse(deep_job, "late")
    for pace, recompute, offload in [
        ("late", "none", "all"),
        ("early", "none", "all"),
        ("late", "mlp", "moments"),
        ("early", "mlp", "all"),
        ("early", "block", "state"),
        ("late", "block", "all"),
    ]:
        lean = rehearse(
            deep_job, pace, f"memory.recompute={recompute}", f"memory.offload={offload}"
        )
        assert f"recompute: {recompute}; offload: {offload}" in lean.stdout
        assert_same_run(lean, plain)


def test_collectives_that_overlap_the_compute_give_the_plain_result(deep_job):
    deep_job.set_for("maskllm", {"maskllm.draws": 2})  # leaves a rank without a row
    plain = deep_job.train()
    late, early = (rehearse(deep_job, pace, ranks=3) for pace in ("late", "early"))
    assert_same_run(late, early)
    assert_same_losses(late, plain)
    assert_agree(late.arrays("variance"), plain.arrays("variance"))


def planned_bytes(text, title="memory per rank"):
    size, unit = re.search(rf"^{title}: ([\d.]+) (\w+)", text, re.MULTILINE).groups()
    return float(size) * UNITS[unit]


def peaks(run):
    """The process's peak so far, after each update."""
    return [float(size) * 2**30 for size in re.findall(r"memory=([\d.]+)GiB", run.stdout)]


def test_the_peak_is_just_under_the_plan_through_saves_restart_and_export(each_job, recipe):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
    if recipe in ("lora", "speculator"):
        # As much memory as the others, so that the allowance for libraries stays a small part.
        sizes["num_hidden_layers"] = 16
    model = describe_model(each_job.folder / "wide", head_dim=64, **sizes)
    each_job.set({"model.path": model, "model.init": "random", "schedule.steps": 3})
    each_job.set({"validation.every": 1, "checkpoint.keep": 1})
    for overrides, status in [(["run.stop_at=1"], STOPPED), (["checkpoint.every=2"], FINISHED)]:
        with each_job.start(*overrides) as process:
            peak = process.peak_resident_bytes()
            plan = planned_bytes(process.finish(status).stdout)
        assert 0.9 * plan <= peak <= plan


def test_memory_does_not_grow_over_many_saves_and_validations(each_job):
    model = describe_model(each_job.folder / "wide", hidden_size=256, intermediate_size=1024)
    each_job.set({"model.path": model, "model.init": "random", "schedule.steps": 24})
    after_each = peaks(each_job.train("validation.every=1", "checkpoint.every=1"))
    assert after_each[-1] - after_each[3] < 0.015 * 2**30  # printed in hundredths


@pytest.fixture
def large_job(job):
    job.set({"model.path": ROOT / "inputs/shapes/llama-2-7b.json", "model.init": "random"})
    job.set({"run.device": "auto", "data.seq_len": 4096, "schedule.global_batch": 256})
    job.set({"maskllm.distillation": 0})
    return job


def test_a_7b_mask_fits_one_card_by_offloading_its_state(large_job):
    text = large_job.call(
        "check", "optimizer.moments=bf16", "--gpu-gib", 80, "--host-gib", 128
    ).stdout
    assert "recompute: none; offload: state" in text
    assert planned_bytes(text) <= 80 * 2**30
    assert planned_bytes(text, "host memory per rank") == pytest.approx(74 * 2**30, rel=0.01)


def test_the_teacher_of_a_lone_rank_is_its_frozen_weights(large_job):
    def frozen(*words):
        text = large_job.call("check", "--gpu-gib", 200, *words).stdout
        return re.search(r"frozen weights ([\d.]+) GiB", text)[1]

    assert frozen("maskllm.distillation=0.3") == frozen() == "12.06"
    assert frozen("maskllm.distillation=0.3", "--ranks", 4) == "12.06"


def test_the_plan_gives_up_speed_only_as_memory_shrinks(large_job):
    def choices(gib):
        layout = ["parallel.tensor=1", "parallel.shard=optimizer"]
        text = large_job.call("check", *layout, "--ranks", 64, "--gpu-gib", gib).stdout
        return re.search(
            r"micro-batch: (\d+) x 4096; recompute: (\w+); offload: (\w+)", text
        ).groups()

    assert choices(80) == ("2", "none", "none")
    assert choices(60) == ("1", "none", "none")
    assert choices(45)[1:] != ("none", "none")


def planned_uses(text):
    uses = re.search(r"^memory per rank: .*\((.*)\)", text, re.MULTILINE)[1]
    return {
        use: float(size) * UNITS[unit]
        for use, size, unit in re.findall(r"(\w[\w ]*) ([\d.]+) ([MG]iB)", uses)
    }


@pytest.mark.parametrize("recipe", ["maskllm", "pretrain"])
def test_full_sharding_leaves_each_of_four_ranks_a_quarter_of_the_state(large_job, recipe):
    large_job.set({"run.recipe": recipe, "maskllm.distillation": None})

    def state(*words):
        uses = planned_uses(large_job.call("check", "--gpu-gib", 1000, *words).stdout)
        kinds = ["weights", "frozen weights", "gradients", "trained state", "moments", "gathered"]
        return sum(uses.get(use, 0) for use in kinds)

    quarter = state("--ranks", 4, "parallel.tensor=1", "parallel.shard=full")
    assert 1 <= quarter / (state() / 4) < 1.15


@pytest.mark.parametrize(
    ("shape", "ranks", "batch", "chosen"),
    [
        ("llama-2-7b", 8, 256, "layout: data 8,"),
        ("llama-2-7b", 64, 16, "x (tensor|pipeline)"),
        ("llama-2-70b", 8, 256, "offload: (state|all)"),
        ("llama-2-70b", 1024, 1024, "offload: none"),
        ("mixtral-8x7b", 64, 256, "x (expert|pipeline)"),
    ],
)
def test_the_planner_picks_a_layout_that_fits(large_job, shape, ranks, batch, chosen):
    large_job.set(
        {"model.path": ROOT / f"inputs/shapes/{shape}.json", "schedule.global_batch": batch}
    )
    text = large_job.call("check", "--gpu-gib", 80, "--ranks", ranks).stdout
    assert re.search(chosen, text)
    assert planned_bytes(text) <= 80 * 2**30
    assert "predicted update, not measured" in text


def test_attention_memory_grows_linearly_with_the_row(large_job):
    def bytes_for(length):
        words = ["run.device=cpu", "schedule.micro_batch=1", "--host-gib", 1000]
        uses = planned_uses(large_job.call("check", *words, f"data.seq_len={length}").stdout)
        return uses["activations"] + uses["workspace"]

    short, medium, long = map(bytes_for, (2048, 4096, 8192))
    assert long - medium == pytest.approx(2 * (medium - short), rel=0.01)


def test_a_refusal_names_what_would_fit(large_job):
    def refuse(*words, naming):
        return large_job.refused(*words, command="check", naming=naming)

    refuse("--gpu-gib", 80, "--host-gib", 90, naming=["host memory", "optimizer.moments = 'bf16'"])
    refuse(
        "--gpu-gib", 80, "memory.offload=none", naming=["GPU memory", "memory.offload = 'state'"]
    )
    refuse("--gpu-gib", 2, naming=["2.00 GiB", "no number of ranks"])
    refuse(
        "--gpu-gib",
        24,
        "--ranks",
        8,
        "parallel.shard=none",
        "parallel.tensor=1",
        naming=["in the layout"],
    )
    message = refuse("--gpu-gib", 48, "--host-gib", 8, naming=["ranks with that much"]).stderr
    ranks = re.search(r"on (\d+) ranks with that much", message)[1]
    large_job.call("check", "--gpu-gib", 48, "--host-gib", 8, "--ranks", ranks)
