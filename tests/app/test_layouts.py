"""Every recipe gives one rank's result in every layout, and any checkpoint restarts in any."""

import re

import numpy as np
import pytest
from harness import (
    ALL_RECIPES,
    RECIPES,
    STOPPED,
    assert_agree,
    assert_identical,
    assert_same_losses,
    describe_model,
    random_ids,
    read_arrays,
    read_attributes,
    read_tensors,
    tiny_job,
    write_ids,
)

from tasks import tasks_job

END = 2
TABLES = "lora.targets=embed_tokens,lm_head,k_proj,up_proj"
# No size divides evenly: 53 tokens, five layers, and heads that ranks must share or split 2 to 1.
SHAPES = {
    "gpt2": {"n_layer": 5, "n_embd": 24, "n_head": 3},
    "gpt_neox": {"num_hidden_layers": 5, "hidden_size": 32, "num_attention_heads": 4},
    "qwen3": {"num_hidden_layers": 5, "num_attention_heads": 6, "num_key_value_heads": 2}
    | {"attention_bias": True, "tie_word_embeddings": True, "layer_types": None}
    | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 3, "pad_token_id": 40},
    "mixtral": {"num_hidden_layers": 5, "num_attention_heads": 4, "num_key_value_heads": 1}
    | {"num_local_experts": 5, "router_jitter_noise": 0.1, "output_router_logits": True},
}

# (model, ranks, the &parallel group)
LAYOUTS = [
    ("gpt2", 3, "shard=none"),
    ("qwen3", 3, "shard=gradients"),
    ("gpt2", 4, "shard=full"),
    ("gpt_neox", 4, "shard_degree=2"),
    ("gpt2", 2, "tensor=2"),
    ("gpt_neox", 3, "tensor=3"),
    ("qwen3", 5, "tensor=5"),
    ("gpt2", 2, "pipeline=2"),
    ("gpt_neox", 3, "pipeline=3 stage_layers=1,3,1"),
    ("qwen3", 2, "pipeline=2 interleave=2"),
    ("gpt2", 2, "context=2"),
    ("qwen3", 3, "context=3"),
    ("mixtral", 2, "expert=2"),
    ("mixtral", 4, "expert=4"),
    ("gpt2", 8, "tensor=2 pipeline=2 shard=full"),
    ("qwen3", 8, "tensor=2 pipeline=2 interleave=2 shard=none"),
    ("gpt_neox", 8, "tensor=2 context=2 shard_degree=2"),
    ("mixtral", 8, "tensor=2 pipeline=2 expert=2"),
    ("mixtral", 8, "context=2 expert=2 shard=full"),
]
TASK_LAYOUTS = [
    (3, "shard=none"),
    (3, "shard=gradients"),
    (4, "shard_degree=2"),
    (2, "tensor=2"),
    (4, "pipeline=4"),
    (4, "pipeline=2 interleave=2 shard=full"),
    (3, "context=3"),
    (6, "tensor=2 pipeline=3 shard=none"),
    (8, "tensor=2 context=2 shard=full"),
]


def keys(layout):
    """Naming one size keeps the planner from choosing the others."""
    named = dict(word.split("=") for word in layout.split())
    return [f"parallel.{key}={value}" for key, value in ({"tensor": 1} | named).items()]


def write_documents(path, count, seed):
    ids = random_ids(count, seed)
    ids[random_ids(count, seed + 1, 9) == 0] = END
    write_ids(path, ids, random_ids(count, seed + 2, 4) > 0)


def awkward_tasks_job(folder):
    """Its model has three heads and four layers, of which two lack a sub-block."""
    job = tasks_job(folder)
    job.set({"model.dropout": 0.1, "optimizer.eps": 1e-4})
    job.set({"schedule.steps": 3, "schedule.micro_batch": 2})
    return job


def awkward_job(folder, recipe, family):
    if recipe == "multitask":
        return awkward_tasks_job(folder)
    job = tiny_job(folder, recipe)
    model = describe_model(folder / "model", family, initializer_range=0.2, **SHAPES[family])
    write_documents(folder / "train.jsonl", 24 * 30, seed=1)
    write_documents(folder / "valid.jsonl", 24 * 5 + 4, seed=4)
    job.set({"model.path": model, "model.init": "random", "model.dropout": 0.1})
    job.set({"data.seq_len": 24, "data.reset_attention": True, "data.reset_positions": True})
    job.set({"schedule.steps": 3, "schedule.global_batch": 7, "optimizer.eps": 1e-4})
    # The router's loss pools over a micro-batch.
    job.set({"schedule.micro_batch": 1 if family == "mixtral" else 2, "data.end_token": END})
    # A hard mask could turn rounding into another choice.
    job.set_for("maskllm", {"maskllm.noise": 0.5, "maskllm.prior": "wanda"})
    job.set_for("lora", {"lora.dropout": 0 if family == "mixtral" else 0.1, "schedule.lr": 0.01})
    job.set_for("speculator", {"speculator.stage2_batch": 21, "speculator.stage2_micro_batch": 4})
    return job


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A job and its run on one rank."""
    made = {}

    def find(recipe, family):
        if (recipe, family) not in made:
            job = awkward_job(tmp_path_factory.mktemp(family), recipe, family)
            made[recipe, family] = job, job.train(into="alone")
        return made[recipe, family]

    return find


def assert_same_training(run, expected):
    assert_same_losses(run, expected)
    log, wanted = run.history(), expected.history()
    assert log.keys() == wanted.keys()
    for name in wanted.keys() - {"train/mask_change"}:
        np.testing.assert_allclose(log[name], wanted[name], rtol=1e-4, err_msg=name)
    assert_agree(run.state(), expected.state())


def assert_same_exports(run, expected):
    assert_agree(read_tensors(run.export), read_tensors(expected.export))
    assert_agree(read_tensors(run.model), read_tensors(expected.model))


def name_of(*words):
    return re.sub(r"\W+", "-", " ".join(map(str, words)))


@pytest.mark.parametrize(
    ("recipe", "family", "ranks", "layout"),
    [(recipe, *case) for recipe in RECIPES for case in LAYOUTS]
    + [("multitask", "cpmant", *case) for case in TASK_LAYOUTS],
)
def test_a_layout_gives_the_result_of_one_rank(alone, recipe, family, ranks, layout):
    job, expected = alone(recipe, family)
    run = job.train(*keys(layout), ranks=ranks, into=name_of(ranks, layout))
    assert_same_training(run, expected)
    sizes = {"tensor": 1, "pipeline": 1, "context": 1, "expert": 1}
    sizes |= {axis: int(size) for axis, size in re.findall(r"(\w+)=(\d+)", layout) if axis in sizes}
    assert read_attributes(run.path / "log.h5").items() >= (sizes | {"ranks": ranks}).items()
    if recipe != "maskllm":
        assert_same_exports(run, expected)
    else:
        assert_identical(
            read_arrays(run.path / "prior.h5"), read_arrays(expected.path / "prior.h5")
        )
        masks, wanted = (read_tensors(each.export) for each in (run, expected))
        assert np.mean([np.mean(masks[name] == wanted[name]) for name in wanted]) > 0.999


@pytest.mark.parametrize(
    ("recipe", "family", "pace", "layout", "recompute"),
    [
        ("pretrain", "gpt2", "late", "tensor=2 pipeline=2 shard=full", "block"),
        ("maskllm", "qwen3", "early", "pipeline=2 interleave=2 shard_degree=2", "mlp"),
        ("pretrain", "mixtral", "early", "context=2 expert=2 shard=gradients", "mlp"),
        ("maskllm", "gpt_neox", "late", "tensor=2 shard_degree=2", "block"),
        ("pretrain", "mixtral", "late", "pipeline=2 stage_layers=4,1 expert=2", "block"),
        ("lora", "qwen3", "late", "tensor=2 pipeline=2 shard=full", "block"),
        ("speculator", "qwen3", "late", "tensor=2 pipeline=2 interleave=2 shard=full", "none"),
        ("speculator", "mixtral", "early", "context=2 expert=2", "none"),
        ("multitask", "cpmant", "late", "tensor=2 pipeline=2 shard=full", "block"),
        ("multitask", "cpmant", "early", "context=2 shard_degree=2", "mlp"),
    ],
)
def test_so_does_a_device_that_queues_its_work(alone, recipe, family, pace, layout, recompute):
    job, expected = alone(recipe, family)
    lean = [f"memory.recompute={recompute}", "memory.offload=all"]
    env = {"LLMTRAIN_TEST_DEVICE": pace}
    assert_same_training(job.train(*keys(layout), *lean, ranks=8, into=pace, env=env), expected)


@pytest.mark.parametrize(
    ("recipe", "family", "settings"),
    [
        ("pretrain", "qwen3", ["optimizer.kind=muon"]),
        ("maskllm", "gpt2", ["maskllm.weight_lr=1e-3", "maskllm.draws=3"]),
        ("maskllm", "qwen3", ["maskllm.exclude=layers.0,layers.1,layers.2,layers.3.self_attn"]),
        ("lora", "qwen3", [TABLES, "lora.dropout=0", "lora.bias=lora_only"]),
        ("lora", "gpt2", ["lora.tokens=50,3,27", "lora.targets=h.3.mlp.c_proj", "lora.full=ln_f"]),
        ("lora", "gpt_neox", ["lora.tokens=50,3,27", "lora.bias=all"]),
    ],
)
@pytest.mark.parametrize("shard", ["none", "full"])
def test_so_do_the_recipes_other_modes(alone, recipe, family, settings, shard):
    job, _ = alone(recipe, family)
    expected = job.train(*settings, into=name_of(*settings))
    layout = keys(f"tensor=2 pipeline=2 shard={shard}")
    run = job.train(*settings, *layout, ranks=8, into=name_of(shard, *settings))
    assert_same_training(run, expected)
    if recipe == "lora":
        assert_same_exports(run, expected)


def test_so_do_adapters_that_keep_zeros(alone):
    job, _ = alone("lora", "qwen3")
    base = alone("maskllm", "qwen3")[1].export
    sparse = [f"model.path={base}", "model.init=pretrained", "lora.dropout=0"]
    expected = job.train(*sparse, into="sparse")
    assert "N:M sparse" in expected.stdout
    run = job.train(*sparse, *keys("tensor=2 pipeline=2 shard=full"), ranks=8, into="sparse-spread")
    assert_same_training(run, expected)
    assert_same_exports(run, expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_narrow_types_follow_in_a_layout_of_every_axis(alone, precision):
    job, expected = alone("pretrain", "mixtral")
    layout = keys("tensor=2 context=2 expert=2 shard=full")
    run = job.train(*layout, f"run.precision={precision}", ranks=8, into=precision)
    np.testing.assert_allclose(run.log()["train/loss"], expected.log()["train/loss"], rtol=2**-6)


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_a_checkpoint_restarts_in_any_layout(alone, recipe):
    job, expected = alone(recipe, "cpmant" if recipe == "multitask" else "qwen3")
    for step, ranks, layout in [(0, 4, "tensor=2 shard=none"), (1, 4, "tensor=2 pipeline=2")]:
        job.train(*keys(layout), f"run.stop_at={step}", ranks=ranks, into="moved", status=STOPPED)
    job.train(*keys("context=3 shard=full"), "run.stop_at=2", ranks=3, into="moved", status=STOPPED)
    run = job.train(*keys("pipeline=2 shard=none"), ranks=4, into="moved")
    assert_same_losses(run, expected)
    assert_agree(run.state(), expected.state())

    # A deck that names a layout still scores and exports on one rank.
    exported = read_tensors(run.export)
    assert_identical(
        read_tensors(job.call("export", "parallel.tensor=4", into="moved").export), exported
    )
    for ranks in (1, 4):
        loss = job.call("eval", *keys("tensor=2 context=2"), ranks=ranks, into="moved").figures()[
            "loss"
        ]
        assert loss == pytest.approx(expected.log()["valid/loss"][-1], rel=1e-5)


LAYERS, WIDTH, KEYS, TOKENS, VOCABULARY = 4, 32, 16, 8 * 16, 64
BLOCK = 2 * WIDTH + WIDTH * (2 * WIDTH + 2 * KEYS) + 3 * WIDTH * 64
MODEL = 4 * (LAYERS * BLOCK + 2 * VOCABULARY * WIDTH + WIDTH)
STREAM = 4 * TOKENS * WIDTH


@pytest.mark.parametrize(
    ("layout", "axis", "expected"),
    [
        # An all-reduce, whole or as its two halves.
        ("shard=none", "data", 3 / 4 * 2 * MODEL),
        ("shard=optimizer", "data", 3 / 4 * 2 * MODEL),
        ("shard=gradients", "data", 3 / 4 * 2 * MODEL),
        # The backward pass gathers again all blocks but the two that are still there.
        ("shard=full", "data", 3 / 4 * (2 * MODEL + 4 * (LAYERS - 2) * BLOCK)),
        ("shard_degree=2", "data", (2 * MODEL + 4 * (LAYERS - 2) * BLOCK) / 2 + MODEL / 2),
        # Four all-reduces a block, as halves, and the two norms' outputs gathered again.
        ("tensor=4", "tensor", 3 / 4 * (10 * LAYERS + 4) * STREAM + 3 * 16 * TOKENS),
        ("pipeline=4 interleave=1", "pipeline", 2 * 3 * STREAM / 4),
        ("pipeline=2 interleave=2", "pipeline", 2 * 3 * STREAM / 4),
        # Keys and values in both passes, and their gradients.
        ("context=4", "context", 3 / 4 * 3 * LAYERS * 4 * TOKENS * 2 * KEYS),
        # Each token visits all four experts: there and back in both passes, and its input again.
        ("expert=4", "expert", LAYERS * (5 * 3 * STREAM / 4 + 2 * 3 * 16)),
    ],
)
def test_the_bytes_sent_are_the_textbook_count(tmp_path, layout, axis, expected):
    job = tiny_job(tmp_path, "pretrain")
    sizes = {"vocabulary": VOCABULARY, "width": WIDTH, "layers": LAYERS, "heads": 4, "key_heads": 2}
    sizes |= {"path": None, "family": "llama", "mlp_width": 64}
    if axis == "expert":
        sizes |= {"family": "mixtral", "experts": 4, "experts_per_token": 4}
    job.set({f"model.{name}": value for name, value in sizes.items()})
    job.set({"schedule.steps": 2, "schedule.global_batch": 8, "schedule.micro_batch": 2})
    log = job.train(*keys(layout), "validation.every=1", ranks=4).log()
    assert log[f"train/bytes_sent_{axis}"].tolist() == [expected] * 2
    assert (log[f"train/seconds_waited_{axis}"] > 0).all()


@pytest.mark.parametrize(
    ("layout", "naming"),
    [
        ("tensor=3", ["tensor = 3 do not divide 8 ranks", "(tensor = 4), (tensor = 2)"]),
        ("tensor=8", ["each rank needs a head, and the model has 4", "(tensor = 4)"]),
        ("pipeline=4", ["each chunk needs a layer, and the model has 2", "(pipeline = 2)"]),
        ("pipeline=2 interleave=2", ["parallel.interleave", "each chunk needs a layer"]),
        ("pipeline=2 stage_layers=1,2", ["they make 3 of the model's 2"]),
        ("pipeline=2 stage_layers=1,1,1", ["a number for each of the 2 stages"]),
        ("interleave=2", ["it needs a pipeline"]),
        ("context=8", ["must divide data.seq_len = 24", "(context = 4)"]),
        ("expert=2", ["the model has 0 experts", "(data parallelism alone)"]),
        ("shard_degree=3", ["must divide the 8 replicas, as 1, 2, 4, 8 do"]),
        ("shard_degree=2 shard=full", ["it means 'hybrid'"]),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_nearest(job, layout, naming):
    job.refused(*keys(layout), "data.seq_len=24", "--ranks", 8, command="check", naming=naming)
