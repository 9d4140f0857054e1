"""Bad input gets status 2 and one message, with its place and a remedy, and changes no file."""

import gzip
import os

import numpy as np
import pytest
from harness import (
    FAILED,
    MODELS,
    MPIRUN,
    REFUSED,
    STOPPED,
    assert_one_message,
    copy_model,
    describe_model,
    random_ids,
    read_tensors,
    snapshot,
    write_ids,
)
from safetensors.numpy import save_file

# Each of these spoils a job, and returns what the message must hold.


def misspelt_key(job):
    job.set({"schedule.warmup_stesp": 3})
    return job.place("schedule.warmup_stesp"), "did you mean schedule.warmup_steps"


def misspelt_group(job):
    job.deck.write_text("&optimiser clip = 1 /\n" + job.deck.read_text())
    return "job.in:1", "optimizer"


def key_of_another_recipe(job):
    job.set({"run.recipe": "pretrain", "maskllm.draws": 2})
    return "job.in:", "maskllm", "this is pretrain"


def repeated_key(job):
    job.deck.write_text("&optimizer clip = 1,\n clip = 2 /\n" + job.deck.read_text())
    return "job.in:2", "optimizer.clip", "twice"


def key_after_a_stray_slash(job):
    job.deck.write_text("&optimizer clip = 1 /\n beta1 = 0.5 /\n" + job.deck.read_text())
    return "job.in:2", "beta1"


def unquoted_path(job):
    job.deck.write_text(job.deck.read_text().replace(f"'{MODELS}/llama'", f"{MODELS}/llama"))
    return job.place("model.path"), "quote"


def rows_longer_than_the_positions(job):
    job.set({"model.path": MODELS / "gpt2", "data.seq_len": 97})
    return job.place("data.seq_len"), "at most 96"


def steps_and_epochs(job):
    job.set({"schedule.epochs": 2})
    return job.place("schedule.epochs"), "keep one"


def more_draws_than_rows(job):
    job.set({"maskllm.draws": 5})
    return job.place("maskllm.draws"), "schedule.global_batch is 4"


def misspelt_allowed_change(job):
    job.set({"run.allow_change": "schedule.step"})
    return job.place("run.allow_change"), "did you mean 'schedule.steps'"


def absent_gpu(job):
    job.set({"run.device": "cuda"})
    return job.place("run.device"), "set run.device = 'cpu'"


def use_model(job, family, **changed_fields):
    job.set({"model.path": "model"})
    return copy_model(family, job.folder / "model", **changed_fields)


def absent_model(job):
    job.set({"model.path": "./nowhere"})
    return job.place("model.path"), "check the path"


def model_not_in_the_hub_cache(job):
    job.set({"model.path": "someone/something"})
    return job.place("model.path"), "scripts/fetch.py someone/something"


def missing_tensor(job):
    model = use_model(job, "gpt2")
    tensors = read_tensors(model)
    del tensors["transformer.h.1.mlp.c_fc.bias"]
    save_file(tensors, model / "model.safetensors")
    return "transformer.h.1.mlp.c_fc.bias is missing", "fetch the model again"


def surplus_tensors(job):
    use_model(job, "gpt2", n_layer=1)
    return "model/model.safetensors", "transformer.h.1.", "use the configuration"


def tensor_of_another_shape(job):
    use_model(job, "llama", intermediate_size=32)
    return "model/model-0000", "[28, 20]", "[32, 20]"


def cut_off_weights(job):
    os.truncate(use_model(job, "gpt2") / "model.safetensors", 9000)
    return "model/model.safetensors", "cut off", "again"


def missing_shard(job):
    (use_model(job, "llama") / "model-00002-of-00003.safetensors").unlink()
    return "model/model-00002-of-00003.safetensors", "again"


def configuration_without_weights(job):
    job.set({"model.path": (use_model(job, "gpt2") / "config.json").rename(job.folder / "a.json")})
    return job.place("model.path"), "model.init = 'random'"


def broken_configuration(job):
    (use_model(job, "gpt2") / "config.json").write_text('{\n"n_layer": 2,\n}')
    return ("model/config.json:3",)


def unknown_model_type(job):
    use_model(job, "llama", model_type="mamba")
    return "model/config.json", "mamba", "gpt2, gpt_bigcode, gpt_neox, llama"


def unknown_rope_scaling(job):
    use_model(job, "llama", rope_parameters={"rope_type": "longrope"})
    return "model/config.json", "longrope", "linear, llama3 and yarn"


def width_that_cannot_be_masked(job):
    job.set({"model.path": describe_model(job.folder / "model", hidden_size=18)})
    job.set({"model.init": "random"})
    return "maskllm.m", "18 inputs"


def folder_without_a_tokenizer(job):
    job.set({"model.tokenizer": MODELS / "gpt2"})
    return job.place("model.tokenizer"), "tokenizer.json"


def text_without_a_tokenizer(job):
    (job.folder / "text.txt").write_text("Some words.")
    job.set({"data.files": "text.txt"})
    return ("llama/tokenizer.json",)


def absent_source(job):
    job.set({"data.files": "nothing-*.jsonl"})
    return job.place("data.files"), "nothing-*.jsonl", "check the path"


def nothing_to_train_on(job):
    job.set({"data.files": None})
    return "job.in", "data.files", "nothing to train on"


def folder_that_is_not_a_run(job):
    (job.folder / "thesis").mkdir()
    (job.folder / "thesis/log.h5").write_text("years of work")
    job.set({"run.dir": "thesis"})
    return job.place("run.dir"), "log.h5", "new or empty"


def bad_json_line(job):
    (job.folder / "train.jsonl").write_text('{"input_ids": [1, 2]}\n' * 40 + '{"input_ids": [1,\n')
    return "train.jsonl:41", "correct or remove"


def id_outside_the_vocabulary(job):
    write_ids(job.folder / "train.jsonl", [*random_ids(40), 53])
    return "train.jsonl:1", "input_ids[40]", "vocabulary of 53"


def text_that_is_not_utf8(job):
    job.set({"model.path": describe_model(job.folder / "model", tokenizer="byte-level")})
    job.set({"model.init": "random", "data.files": "latin1.txt"})
    (job.folder / "latin1.txt").write_text("plain\n" * 99 + "naïve\n", encoding="latin-1")
    return "latin1.txt:100", "UTF-8", "iconv"


def cut_off_source(job):
    whole = gzip.compress((job.folder / "train.jsonl").read_bytes())
    (job.folder / "train.jsonl.gz").write_bytes(whole[:-20])
    job.set({"data.files": "train.jsonl.gz"})
    return "train.jsonl.gz", "cut"


def too_little_data(job):
    write_ids(job.folder / "train.jsonl", random_ids(16))
    return job.place("data.files"), "16 tokens", "add data"


def no_target_with_loss(job):
    write_ids(job.folder / "train.jsonl", random_ids(99), np.zeros(99, bool))
    return "train.jsonl", "carries loss", "mark the tokens to learn"


def empty_validation_share(job):
    job.set({"data.valid_files": None, "data.split": [1000, 1]})
    return job.place("data.split"), "larger share"


SEEN_AT_A_GLANCE = [
    misspelt_key,
    misspelt_group,
    key_of_another_recipe,
    repeated_key,
    key_after_a_stray_slash,
    unquoted_path,
    rows_longer_than_the_positions,
    steps_and_epochs,
    more_draws_than_rows,
    misspelt_allowed_change,
    absent_gpu,
    absent_model,
    model_not_in_the_hub_cache,
    missing_tensor,
    surplus_tensors,
    tensor_of_another_shape,
    cut_off_weights,
    missing_shard,
    configuration_without_weights,
    broken_configuration,
    unknown_model_type,
    unknown_rope_scaling,
    width_that_cannot_be_masked,
    folder_without_a_tokenizer,
    text_without_a_tokenizer,
    absent_source,
    nothing_to_train_on,
    folder_that_is_not_a_run,
]
SEEN_IN_THE_DATA = [
    bad_json_line,
    id_outside_the_vocabulary,
    text_that_is_not_utf8,
    cut_off_source,
    too_little_data,
    no_target_with_loss,
    empty_validation_share,
]
# One for each place where ranks must agree on a refusal.
ALSO_ON_RANKS = [
    misspelt_key,
    missing_tensor,
    absent_gpu,
    absent_source,
    folder_that_is_not_a_run,
    bad_json_line,
    text_that_is_not_utf8,
    cut_off_source,
    too_little_data,
]


def bare_machine(job):
    return {"HF_HUB_CACHE": job.folder / "hub", "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("spoil", SEEN_AT_A_GLANCE)
def test_the_job_and_check_refuse(job, spoil):
    fragments = spoil(job)
    for command in (None, "check"):
        job.refused(command=command, naming=fragments, env=bare_machine(job))


@pytest.mark.parametrize(
    ("spoil", "ranks"),
    [(spoil, 1) for spoil in SEEN_IN_THE_DATA] + [(spoil, 3) for spoil in ALSO_ON_RANKS],
)
def test_the_job_refuses_before_it_makes_a_run(job, tmp_path_factory, spoil, ranks):
    cache = tmp_path_factory.mktemp("cache")
    job.set({"data.cache": cache})
    job.refused(ranks=ranks, naming=spoil(job), env=bare_machine(job))
    assert not list(cache.glob("*.partial"))


def test_bad_data_leaves_an_existing_run_as_it_was(job):
    job.train("run.stop_at=2", status=STOPPED)
    job.refused(naming=bad_json_line(job))


def test_a_gpu_that_slurm_granted_is_not_silently_left_idle(job):
    env = bare_machine(job) | {"SLURM_JOB_GPUS": "0"}
    job.refused("run.device=auto", env=env, naming=["Slurm granted GPUs", "run.device = 'cpu'"])


def test_a_task_that_mpi_leaves_alone_is_refused_but_not_a_rank_of_mpirun(job):
    one_of_four_tasks = {"SLURM_STEP_NUM_TASKS": 4, "PMI_RANK": 0}
    job.refused(env=one_of_four_tasks, naming=["4 tasks", "--mpi=pmix"])
    job.train(launcher=[*MPIRUN, "-n", 1], env={"SLURM_STEP_NUM_TASKS": 4})


def test_a_folder_that_cannot_be_made_is_refused(job):
    run = job.train(into="train.jsonl/run", status=REFUSED)
    assert_one_message(run, "run.dir = 'train.jsonl/run'", "cannot write")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_gradient_that_is_not_finite_ends_the_job_and_is_never_saved(each_job, ranks):
    model = use_model(each_job, "gpt2")
    tensors = read_tensors(model)
    tensors["transformer.h.0.ln_1.bias"][0] = np.nan
    save_file(tensors, model / "model.safetensors")
    each_job.set_for("maskllm", {"maskllm.prior": "magnitude"})
    run = each_job.train("checkpoint.every=1", ranks=ranks, status=FAILED)
    assert_one_message(run, "update 1", "not finite")
    assert not snapshot(run.path / "checkpoints")


def test_a_folder_that_mpi_io_cannot_name_is_refused_before_training(job):
    job.refused(into="r" * 181, ranks=2, naming=["too long for MPI-IO"])
    job.train("schedule.steps=1", into="r" * 180, ranks=2)
