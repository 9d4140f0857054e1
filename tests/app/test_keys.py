"""Every key has an effect that can be seen, under every recipe that accepts it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from harness import (
    ALL_RECIPES,
    FINISHED,
    MODEL_RECIPES,
    MODELS,
    RECIPES,
    REFUSED,
    ROOT,
    STOPPED,
    TOKENIZERS,
    describe_model,
    llmtrain,
    random_ids,
    read_config,
    read_tensors,
    tiny_job,
    write_records,
)

ANYTHING_ELSE = object()


@dataclass
class Case:
    """With `given`, the key's `value` turns what `observe` sees in a run into `expected`."""

    value: object
    observe: Callable
    expected: object = ANYTHING_ELSE
    given: tuple = ()
    status: int = FINISHED
    only_for: str | None = None  # the other recipes refuse it
    of_models: bool = False  # a speculator leaves its base as it is, and has targets of its own


def series(name):
    return lambda run: run.log()[name].tolist()


def printed(pattern):
    return lambda run: re.findall(pattern, run.stdout)


def saved_steps(run):
    return run.saved_steps()


def state(run):
    return [values.tobytes() for values in run.arrays("value").values()]


def exported_family(run):
    return read_config(run.model)["model_type"]


def kept_share(run):
    return (read_tensors(run.model)["model.layers.0.mlp.up_proj.weight"] != 0).mean()


def exported_tokenizer(run):
    return (run.export / "tokenizer.json").read_bytes()


def exact(values):
    return pytest.approx(list(values), rel=1e-12)


losses, rates = series("train/loss"), series("train/lr")
training_tokens = printed(r"over (\d+) training tokens")
DONE = np.arange(6) / 6
COSINE = (1 + np.cos(np.pi * DONE)) / 2
TEXT = ("model.path=described", "model.init=random", "data.files=text.jsonl")
FIELDS = ("data.files=fields.jsonl", "data.valid_files=fields.jsonl")

CASES = {
    "run.seed": Case(7, losses),
    "run.log_every": Case(4, lambda run: run.printed_steps(), [4, 6]),
    "run.device": Case("cuda", lambda run: "no GPU is usable" in run.stderr, True, status=REFUSED),
    "run.precision": Case("bf16", losses),
    "run.stop_at": Case(2, saved_steps, [2], status=STOPPED),
    "run.max_hours": Case(1e-9, saved_steps, [0], status=STOPPED),
    "run.benchmark": Case(
        "T", lambda run: (run.path.exists(), run.printed_steps()[-1]), (False, 6)
    ),
    "model.path": Case(MODELS / "qwen2", exported_family, "qwen2", of_models=True),
    "model.init": Case("random", losses),
    "model.tokenizer": Case(
        TOKENIZERS / "sentencepiece",
        lambda run: (losses(run), exported_tokenizer(run)),
        given=TEXT,
    ),
    "model.dropout": Case(0.2, losses, of_models=True),
    "data.files": Case("train.jsonl,valid.jsonl", training_tokens, ["311"]),
    "data.valid_files": Case(
        "train.jsonl", printed(r"validation after.*tokens=(\d+)"), ["160"], of_models=True
    ),
    "data.split": Case("100,61", training_tokens, ["100"], given=("data.valid_files=",)),
    "data.seq_len": Case(8, series("train/tokens"), [32, 64, 96, 128, 160, 192]),
    "data.cache": Case("shelf", printed(r"train.jsonl: .* in (\w+)/"), ["shelf"]),
    "data.mock": Case("T", printed("mock data"), ["mock data"]),
    "data.text_field": Case("body", losses, given=TEXT),
    "data.ids_field": Case("reversed", losses, given=FIELDS),
    "data.labels_field": Case("odd", losses, given=FIELDS),
    "schedule.steps": Case(7, series("train/step"), [1, 2, 3, 4, 5, 6, 7]),
    "schedule.epochs": Case(1.5, series("train/step"), [1, 2, 3, 4], of_models=True),
    "schedule.global_batch": Case(1, series("train/tokens"), [16, 32, 48, 64, 80, 96]),
    "schedule.micro_batch": Case(1, printed(r"micro-batch: (\d+)"), ["1"]),
    "schedule.lr": Case(0.01, rates, exact(0.001 + 0.009 * COSINE)),
    "schedule.min_lr": Case(0, rates, exact(0.002 * COSINE)),
    "schedule.warmup_steps": Case(4, rates, exact([5e-4, 1e-3, 1.5e-3, 2e-3, 2e-3, 1.1e-3])),
    "schedule.decay": Case("linear", rates, exact(0.002 - 0.0018 * DONE)),
    "optimizer.kind": Case("muon", state, only_for="pretrain"),
    "optimizer.momentum": Case(0.5, state, given=("optimizer.kind=muon",), only_for="pretrain"),
    "optimizer.beta1": Case(0.7, state),
    "optimizer.beta2": Case(0.5, state),
    "optimizer.eps": Case(1e-3, state),
    "optimizer.weight_decay": Case(0.3, state),
    "optimizer.clip": Case(1e-3, state),
    "optimizer.moments": Case("bf16", state),
    "memory.recompute": Case("block", printed(r"activations ([\d.]+ \w+)"), of_models=True),
    "memory.offload": Case("state", printed(r"trained state [\d.]+ \w+|offload: \w+")),
    "checkpoint.every": Case(2, saved_steps, [4, 6]),
    "checkpoint.minutes": Case(1e-12, saved_steps, [5, 6]),
    "checkpoint.keep": Case(3, saved_steps, [4, 5, 6], given=("checkpoint.every=1",)),
    "checkpoint.keep_every": Case(2, saved_steps, [2, 4, 6]),
    "validation.every": Case(4, series("valid/step"), [4, 6]),
    "validation.batches": Case(
        1,
        printed(r"validation after.*tokens=(\d+)"),
        ["64", "149"],
        given=("validation.every=4",),
        of_models=True,
    ),
    "validation.protocol": Case(
        "whole_windows", printed(r"validation after.*=(\d+)"), ["135"], of_models=True
    ),
    "maskllm.n": Case(1, kept_share, 0.25),
    "maskllm.prior": Case("none", losses),
    "maskllm.prior_strength": Case(1, losses),
    "maskllm.initial_deviation": Case(0.1, losses),
    "maskllm.scale_start": Case(200, series("train/scale"), exact(200 + 300 * DONE)),
    "maskllm.scale_end": Case(700, series("train/scale"), exact(100 + 600 * DONE)),
    "maskllm.temperature_start": Case(2, series("train/temperature"), exact(2 - 1.95 * DONE)),
    "maskllm.temperature_end": Case(1, series("train/temperature"), exact(4 - 3 * DONE)),
    "maskllm.regulariser": Case(0.1, state),
    "maskllm.draws": Case(2, losses),
    "maskllm.m": Case(2, kept_share, 0.5, given=("maskllm.n=1",)),
    "maskllm.exclude": Case("mlp", kept_share, 1),
    "maskllm.calibration_rows": Case(1, losses),
    "maskllm.calibration_order": Case("pruned", losses),
    "maskllm.damping": Case(1, losses),
    "maskllm.noise": Case(0.5, losses),
    "maskllm.hard": Case("F", losses),
    "maskllm.graded": Case("F", losses),
    "maskllm.distillation": Case(0.9, state),
    "maskllm.weight_lr": Case(0.01, losses),
    "maskllm.export_npz": Case("T", lambda run: len(list(run.export.glob("*.npz"))), 1),
    "lora.rank": Case(5, printed(r"adapters of rank (\d+)"), ["5"]),
    "lora.alpha": Case(1.5, losses),
    "lora.rslora": Case("T", losses),
    "lora.dropout": Case(0.2, losses),
    "lora.targets": Case("q_proj,v_proj", printed(r"(\d+) adapters"), ["4"]),
    "lora.merge": Case("F", lambda run: run.model.name, "export"),
    "lora.keep_sparsity": Case("F", kept_share, 1, given=("model.path=sparse/export",)),
    "pretrain.router_loss": Case(0.5, state, given=(f"model.path={MODELS / 'mixtral'}",)),
    "pretrain.keep_sparsity": Case("F", kept_share, 1, given=("model.path=sparse/export",)),
}

# A logged rate or temperature proves nothing unless the trained state feels it.
ALSO_MOVES_THE_STATE = re.compile(r"schedule\.(?!micro_batch)|maskllm\.(scale|temperature)")


class Bench:
    """One recipe's job, with the files that the cases name, and the runs that they start from."""

    def __init__(self, folder, recipe):
        tiny_job(folder, "maskllm").train("schedule.steps=0", into="sparse")
        self.job = tiny_job(folder, recipe)
        # Its second stage and their schedule have tests of their own.
        self.job.set_for("speculator", {"speculator.stage1_steps": 6, "schedule.decay": "cosine"})
        self.runs = {}
        describe_model(folder / "described", tokenizer="byte-level")
        write_records(folder / "text.jsonl", [{"text": "One text. " * 30, "body": "Other. " * 30}])
        ids = random_ids(99).tolist()
        odd = [token if token % 2 else -100 for token in ids]
        fields = {"input_ids": ids, "reversed": ids[::-1], "odd": odd}
        write_records(folder / "fields.jsonl", [fields])

    def run(self, *overrides, status=FINISHED):
        if overrides not in self.runs:
            options = {"into": f"run-{len(self.runs)}", "env": {"CUDA_VISIBLE_DEVICES": ""}}
            self.runs[overrides] = self.job.train(*overrides, status=status, **options)
        return self.runs[overrides]


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    return {recipe: Bench(tmp_path_factory.mktemp(recipe), recipe) for recipe in RECIPES}


def recipes_of(key):
    group = CASES[key].only_for or key.split(".")[0]
    return [group] if group in RECIPES else MODEL_RECIPES if CASES[key].of_models else RECIPES


@pytest.mark.parametrize(
    ("key", "recipe"), [(key, recipe) for key in CASES for recipe in recipes_of(key)]
)
def test_the_key_has_its_effect(benches, key, recipe):
    case, bench = CASES[key], benches[recipe]
    plain = bench.run(*case.given)
    changed = bench.run(*case.given, f"{key}={case.value}", status=case.status)
    assert case.observe(changed) != case.observe(plain)
    if case.expected is not ANYTHING_ELSE:
        assert case.observe(changed) == case.expected
    if ALSO_MOVES_THE_STATE.match(key):
        assert state(changed) != state(plain)


# The keys whose effect takes more than one run to see.


def run_recipe(benches):
    with_mask = [name for name in RECIPES if (benches[name].run().export / "mask.h5").exists()]
    assert with_mask == ["maskllm"]


def run_dir(benches):
    for bench in benches.values():
        bench.job.train()
        bench.job.train("run.dir=some/where")
        exports = set(bench.job.folder.glob("*/*/export"))
        assert exports == {bench.job.folder / run / "export" for run in ("runs/job", "some/where")}


def run_allow_change(benches):
    for bench in benches.values():
        bench.job.train("run.stop_at=2", into="changed", status=STOPPED)
        bench.job.train("run.seed=7", into="changed", status=REFUSED)
        bench.job.train("run.seed=7", "run.allow_change=run.seed", into="changed")


def allow_other_base(benches):
    job, other = benches["maskllm"].job, ("maskllm.prior=sparse/export", "model.init=random")
    job.train(*other, into="other", status=REFUSED)
    job.train(*other, "maskllm.allow_other_base=T", into="other")


def checkpoint_step(benches):
    for bench in benches.values():
        into = bench.run("checkpoint.every=1").path
        newest = bench.job.call("eval", into=into).figures()
        assert bench.job.call("eval", "checkpoint.step=5", into=into).figures() != newest


def run_deterministic(benches):
    shape = [f"model.path={ROOT}/inputs/shapes/smollm2-135m.json", "model.init=random"]
    on_gpu = [*shape, "data.seq_len=2048", "run.device=auto", "--gpu-gib", 80]
    workspace = printed(r"workspace [\d.]+ \w+")
    for bench in (benches[name] for name in MODEL_RECIPES):  # whose gradients pass attention
        fast, exact = (bench.job.call("check", *on_gpu, f"run.deterministic={on}") for on in "FT")
        assert workspace(exact) != workspace(fast)


def link_speed(key, ranks):
    def scenario(benches):
        shape = [f"model.path={ROOT}/inputs/shapes/llama-2-7b.json", "model.init=random"]
        words = [*shape, "run.device=auto", "--gpu-gib", 80, "--ranks", ranks]
        seconds = printed(r"predicted update, not measured: (\S+) s")
        words += ["parallel.tensor=1", "parallel.shard=full"]
        for bench in benches.values():
            usual, slow = (bench.job.call("check", *words, *more) for more in ([], [f"{key}=1"]))
            assert float(seconds(slow)[0]) > float(seconds(usual)[0])

    return scenario


# The files whose tests give these keys a value and see its effect.
ELSEWHERE = {
    "test_checkpoints.py": "checkpoint.source checkpoint.stripe_mib",
    "test_faults.py": "parallel.timeout_minutes",
    "test_blends.py": "data.weights data.valid_weights data.test_files data.test_weights",
    "test_branches.py": "run.from",
    "test_documents.py": "data.reset_positions data.reset_attention data.mask_end_loss "
    "data.end_token",
    "test_examples.py": "data.packing data.overlong data.mock_lengths data.prompt_field "
    "data.completion_field",
    "test_generate.py": "generate.prompt generate.prompt_file generate.tokens "
    "generate.temperature generate.top_k generate.top_p generate.cache generate.context",
    "test_speculation.py": "generate.speculate generate.tree",
    "test_speculator.py": "speculator.heads speculator.width speculator.tie speculator.scale_input "
    "speculator.from speculator.allow_other_base speculator.stage1_steps "
    "speculator.prompt_len speculator.generate_len speculator.stage2_batch "
    "speculator.stage2_micro_batch speculator.temperature speculator.top_k speculator.top_p",
    "test_layouts.py": "parallel.tensor parallel.pipeline parallel.context parallel.expert "
    "parallel.interleave parallel.stage_layers parallel.shard parallel.shard_degree",
    "test_multitask.py": "multitask.tasks",
    "test_log_formats.py": "log.json_lines log.tensorboard",
    "test_monitoring.py": "log.tensors_every log.profile_at log.profile_updates log.profile_ranks "
    "optimizer.nonfinite_limit",
    "test_lora.py": "lora.bias lora.full lora.tokens lora.adapter model.new_tokens",
    "test_schedules.py": "run.keep_schedule schedule.cooldown_steps schedule.decay_steps "
    "schedule.warmup_fraction schedule.plateau_fraction",
    "test_sizes.py": "model.family model.vocabulary model.width model.layers model.heads "
    "model.key_heads model.head_size model.mlp_width model.positions model.activation "
    "model.tied_head model.rotary_base model.rotary_fraction model.parallel_residual "
    "model.attention_bias model.mlp_bias model.window model.norm_epsilon "
    "model.initial_deviation model.experts model.experts_per_token",
}

SCENARIOS = {
    "run.deterministic": run_deterministic,
    "parallel.node_bandwidth": link_speed("parallel.node_bandwidth", 8),
    "parallel.network_bandwidth": link_speed("parallel.network_bandwidth", 16),
    "run.recipe": run_recipe,
    "run.dir": run_dir,
    "run.allow_change": run_allow_change,
    "checkpoint.step": checkpoint_step,
    "maskllm.allow_other_base": allow_other_base,
}


@pytest.mark.parametrize("key", SCENARIOS)
def test_the_key_has_its_effect_across_runs(benches, key):
    SCENARIOS[key](benches)


def test_every_key_and_recipe_has_a_case():
    reference = llmtrain("keys").stdout
    keys = re.findall(r"^  (\w+\.\w+) \(", reference, re.MULTILINE)
    elsewhere = {key: file for file, names in ELSEWHERE.items() for key in names.split()}
    assert sorted(keys) == sorted([*CASES, *SCENARIOS, *elsewhere])
    for key, file in elsewhere.items():
        assert key.split(".")[1] in (ROOT / "tests/app" / file).read_text()
    recipes = re.findall(r"'(\w+)'", re.search(r"run\.recipe \([^)]*", reference)[0])
    assert recipes == ALL_RECIPES


def test_a_constant_rate_is_constant(benches):
    assert rates(benches["pretrain"].run("schedule.decay=constant")) == [0.002] * 6
