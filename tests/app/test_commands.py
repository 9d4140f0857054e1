"""check, prepare, eval, keys, --help and --version, and the decks that come with the project."""

import re
import shlex
import shutil

import pytest
from harness import (
    MODELS,
    REFUSED,
    ROOT,
    STOPPED,
    TOKENIZERS,
    assert_one_message,
    assert_same_run,
    describe_model,
    llmtrain,
    random_ids,
    read_arrays,
    snapshot,
    valid_ids,
    write_ids,
)

from reference import Model

# With this, starting MPI fails.
BROKEN_MPI = {"OMPI_MCA_pml": "none-such"}


def test_help_names_every_command():
    text = llmtrain("--help", env=BROKEN_MPI).stdout
    for command in ("check", "prepare", "eval", "generate", "export", "keys"):
        assert f"llmtrain {command} " in text
    assert llmtrain("eval", "--help").stdout == text
    assert llmtrain(status=REFUSED).stderr == text


def test_the_version_lists_the_back_ends():
    text = llmtrain("--version", env=BROKEN_MPI).stdout
    assert re.match(r"llmtrain \d+\.\d+\.\d+\nback ends: cpu", text)


@pytest.mark.parametrize(
    ("words", "fragment"),
    [
        ("evaluate job.in", "'evaluate' is neither a command nor a deck"),
        ("check", "DECK is required"),
        ("absent.in", "absent.in: cannot read the deck"),
        ("job.in --ranks 2", "--ranks"),
        ("check job.in --ranks 0", "--ranks"),
        ("check job.in --gpu-gib nan", "--gpu-gib"),
        ("job.in steps=3", "group.key=value"),
        ("job.in schedule.steps=many", "schedule.steps"),
        ("job.in checkpoint.step=3", "applies to eval and export"),
        ("export job.in", "run the job first"),
        ("eval job.in checkpoint.step=3", "has no checkpoint"),
        ("keys optimiser", "the groups are run, model"),
    ],
)
def test_a_bad_command_line_is_refused(job, words, fragment):
    assert_one_message(llmtrain(*words.split(), cwd=job.folder, status=REFUSED), fragment)
    assert not (job.folder / "runs").exists()


def test_keys_lists_one_group():
    text = llmtrain("keys", "Optimizer", env=BROKEN_MPI).stdout
    assert text.startswith("&optimizer\n")
    assert text.count("&") == 1
    assert text in llmtrain("keys").stdout


def test_the_page_of_keys_is_up_to_date():
    page = (ROOT / "docs/keys.md").read_text()
    assert page[page.index("## ") :] == llmtrain("keys", "--markdown").stdout


def test_check_plans_without_mpi_and_writes_nothing(each_job):
    before = snapshot(each_job.folder)
    text = each_job.call("check", "--ranks", 2, "schedule.warmup_steps=2", env=BROKEN_MPI).stdout
    assert snapshot(each_job.folder) == before
    for topic in ("ranks: 2", "memory per rank: ", "disk: ", "time: "):
        assert topic in text
    rates = each_job.train("schedule.warmup_steps=2").log()["train/lr"]
    assert f"first {rates[0]:.3e}, peak {rates.max():.3e}, last {rates[-1]:.3e}" in text


def test_check_speaks_once_under_mpirun(job):
    assert job.call("check", ranks=2).stdout.count("&schedule") == 1


def test_check_refuses_what_cannot_fit_and_says_what_would(job):
    job.set({"model.path": ROOT / "inputs/shapes/llama-2-7b.json", "model.init": "random"})
    job.set({"run.device": "auto", "data.seq_len": 1024, "schedule.global_batch": 256})
    job.refused("--host-gib", 16, command="check", naming=["needs", "16.00 GiB"])
    cluster = ["--gpu-gib", 80, "--ranks", 8]
    assert "device: cuda (H100, 80 GiB); precision: bf16" in job.call("check", *cluster).stdout
    job.refused(*cluster, "--host-gib", 1, command="check", naming=["host memory"])


def test_check_refuses_slices_that_a_gpus_fp8_cannot_multiply(job):
    sizes = {"hidden_size": 80, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 40}
    model = describe_model(job.folder / "model", intermediate_size=64, **sizes)
    job.set({"model.path": model, "model.init": "random", "run.device": "auto"})
    job.set({"run.precision": "fp8"})
    gpus = ["--gpu-gib", 80, "--ranks", 2]
    assert "layout: data 2" in job.call("check", *gpus).stdout
    job.refused(*gpus, "parallel.tensor=2", command="check", naming=["FP8", "multiple of 16"])
    job.call("check", *gpus, "parallel.tensor=2", "run.precision=bf16")


def test_the_job_refuses_what_cannot_fit(job):
    model = describe_model(job.folder / "model", hidden_size=2**17, intermediate_size=2**20)
    job.refused(f"model.path={model}", "model.init=random", naming=["needs", "TiB"])


@pytest.mark.parametrize("source", ["deck.in", "check"])
def test_the_effective_deck_reproduces_the_run(each_job, source):
    overrides = ["schedule.lr=0.0012345678901234567", "run.seed=7", "model.dropout=0.1"]
    overrides += ["schedule.steps=", "schedule.epochs=1.5", "data.valid_files=", "data.split=8,1,1"]
    original = each_job.train(*overrides)
    effective = (original.path / "deck.in").read_text()
    text = effective if source == "deck.in" else each_job.call("check", *overrides).stdout
    (each_job.folder / "again.in").write_text(text)
    assert "the run is finished" in each_job.train(deck="again.in").stdout
    again = each_job.train(deck="again.in", into="again")
    assert_same_run(again, original)
    assert (again.path / "deck.in").read_text() == effective.replace("runs/job", "again")


@pytest.mark.parametrize("deck", sorted(ROOT.glob("inputs/*.in")), ids=lambda deck: deck.name)
def test_the_project_s_decks_are_valid(job, deck):
    # Hub models and texts are not here; a deck's keys are checked all the same.
    if "tokenizer" in deck.read_text():
        stand_ins = [f"model.tokenizer={TOKENIZERS / 'byte-level'}"]
    else:
        model = describe_model(
            job.folder / "model", tokenizer="byte-level", max_position_embeddings=2**17
        )
        stand_ins = [f"model.path={model}", "model.init=random"]
    (job.folder / "inputs").symlink_to(ROOT / "inputs")
    stand_ins += ["data.files=train.jsonl,valid.jsonl", "data.valid_files="]
    job.call("check", *stand_ins, "--gpu-gib", 80, "--ranks", 8, deck=deck)


def test_prepare_makes_the_datasets_that_the_job_uses(job):
    assert "161 training, 150 validation" in job.call("prepare", ranks=2).stdout
    assert not (job.folder / "runs").exists()
    cache = snapshot(job.folder / "datasets")
    run = job.train()
    assert snapshot(job.folder / "datasets") == cache

    by_length = {len(read_arrays(file)["tokens"]): file for file in job.folder.glob("datasets/*")}
    job.set({"data.files": by_length[161], "data.valid_files": by_length[150]})
    assert_same_run(job.train(into="prepared"), run)


def test_files_saved_on_windows_give_the_same_run(job):
    clean = job.train(into="clean")
    job.deck.write_text("My first job\n" + job.deck.read_text().replace("&run", "&RUN"))
    for file in (job.deck, job.folder / "train.jsonl"):
        file.write_text(file.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert_same_run(job.train(), clean)


def test_the_cache_may_lie_inside_the_run(job):
    assert job.train("data.cache=run/data/cache", into="run").export.is_dir()


def test_eval_scores_the_model_as_loaded_where_there_is_no_checkpoint(each_job):
    ids = valid_ids(each_job)
    run = each_job.call("eval")
    assert "using the model as loaded" in run.stdout
    assert re.search(r"\nloss=\d\.\d{6} perplexity=\d+\.\d{4} tokens=149\n$", run.stdout)
    assert run.figures()["loss"] == pytest.approx(Model.load(MODELS / "llama").loss(ids, 16), 1e-5)
    assert not run.path.exists()


def test_eval_scores_any_checkpoint_and_changes_nothing(each_job):
    each_job.set({"checkpoint.every": 2, "validation.every": 2})
    losses = each_job.train("run.stop_at=4", status=STOPPED).log()["valid/loss"]
    before = snapshot(each_job.folder)
    newest, older = each_job.call("eval", ranks=2), each_job.call("eval", "checkpoint.step=2")
    assert "step-000004.h5" in newest.stdout
    assert [older.figures()["loss"], newest.figures()["loss"]] == pytest.approx(losses, rel=1e-5)
    assert snapshot(each_job.folder) == before
    each_job.refused("checkpoint.step=3", command="eval", naming=["only 4, 2"])


@pytest.mark.parametrize(
    ("in_deck", "overrides"),
    [
        ({}, []),
        ({"data.valid_files": None, "data.split": [9, 1]}, []),
        ({}, ["data.valid_files=", "DATA.split=9,1", "run.dir=it's mine"]),
        ({"data.files": None, "data.valid_files": None, "data.mock": True}, []),
    ],
)
def test_the_suggested_command_scores_other_data(job, in_deck, overrides):
    job.set(in_deck)
    *_, exported, suggestion = job.train(*overrides).stdout.splitlines()
    ids = random_ids(40, seed=8)
    write_ids(job.folder / "other.jsonl", ids)
    words = shlex.split(suggestion.split("llmtrain ")[1].replace("FILE", "other.jsonl"))
    figures = llmtrain(*words, "data.seq_len=30", cwd=job.folder).figures()
    export = Model.load(job.folder / exported.removeprefix("exported to "))
    assert figures["loss"] == pytest.approx(export.loss(ids, 30), rel=1e-5)


def put_in_hub_cache(cache, name, model):
    """Lays a model out as huggingface_hub does, beside an older snapshot that is empty."""
    repository = cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(model, repository / "blobs")
    for folder in ("refs", "snapshots/0ld", "snapshots/c0ffee"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("c0ffee")
    for number, blob in enumerate(list((repository / "blobs").iterdir())):
        (repository / "snapshots/c0ffee" / blob.name).symlink_to(f"../../blobs/{number}")
        blob.rename(blob.with_name(str(number)))
    return repository / "snapshots/c0ffee"


@pytest.mark.parametrize(
    ("variable", "below"),
    [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("HOME", ".cache/huggingface/hub")],
)
def test_a_hub_name_is_found_in_the_cache(job, variable, below):
    put_in_hub_cache(job.folder / "home" / below, "some-one/Tiny_1.5", MODELS / "llama")
    env = dict.fromkeys(["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"], "")
    run = job.train("model.path=some-one/Tiny_1.5", env=env | {variable: job.folder / "home"})
    assert not any(file.is_symlink() for file in run.export.iterdir())
    assert "the run is finished" in job.train().stdout


@pytest.mark.parametrize("absent", ["config.json", "model.safetensors"])
def test_a_half_fetched_model_prints_the_command_that_fetches_it(job, absent):
    (put_in_hub_cache(job.folder / "hub", "tiny", MODELS / "gpt2") / absent).unlink()
    env = {"HF_HUB_CACHE": job.folder / "hub"}
    job.refused("model.path=tiny", env=env, naming=[absent, "scripts/fetch.py tiny"])


def test_ranks_without_a_row_are_pointed_out(job):
    assert "no row" not in job.call("check", "--ranks", 4).stdout
    assert "2 of 4 ranks have no row" in job.call("check", "--ranks", 4, "maskllm.draws=2").stdout
