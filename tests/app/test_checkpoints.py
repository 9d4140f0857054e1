"""No kill, full disk or damaged file costs more than the updates since the last good save."""

import json
import os
import resource
import shutil
import signal
import subprocess

import h5py
import pytest
from harness import (
    FAILED,
    ROOT,
    STOPPED,
    WITHOUT_SHARED_MEMORY,
    assert_identical,
    assert_one_message,
    assert_same_run,
    describe_model,
    read_attributes,
    snapshot,
    tiny_job,
)


class FolderView:
    """What a run's folder holds at one moment."""

    def __init__(self, folder):
        self.partial_files = {file.name for file in folder.rglob("*.partial")}
        self.steps = sorted(int(file.stem[5:]) for file in folder.glob("checkpoints/*.h5"))
        self.noted = int((folder / "newest-checkpoint").read_text())
        self.written = [file.stat().st_size for file in folder.glob("checkpoints/*.partial")]


STAGES_OF_A_SAVE = {
    "file just created": lambda view: view.written and view.written[0] < 4096,
    "arrays being written": lambda view: view.written and view.written[0] > 50_000,
    "renamed but not noted": lambda view: view.steps[-1] > view.noted,
    "noted but not pruned": lambda view: len(view.steps) == 2 and view.steps[-1] == view.noted,
    "log being written": lambda view: "log.h5.partial" in view.partial_files,
}


def kill_when(process, condition):
    """Freezes the process again and again until the condition holds, and kills it right there."""

    def caught():
        process.child.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        holds = condition()
        process.child.send_signal(signal.SIGKILL if holds else signal.SIGCONT)
        return holds

    process.wait_until(caught, pause=1e-4)
    return process.finish(-signal.SIGKILL)


def test_a_kill_at_any_stage_of_a_save_loses_nothing(each_job):
    each_job.set({"schedule.steps": 10**6, "validation.every": 0, "checkpoint.keep": 1})
    each_job.set({"checkpoint.every": 1})
    newest = 1
    folder = each_job.train("run.stop_at=1", status=STOPPED).path
    for stage, is_at in STAGES_OF_A_SAVE.items():
        with each_job.start() as process:
            process.wait_for_output("saved ")
            run = kill_when(process, lambda is_at=is_at: is_at(FolderView(folder)))
        assert f"restarting after update {newest} " in run.stdout, stage
        newest = run.saved_steps()[-1]
        assert run.log()["train/step"][-1] >= newest - 1

    end = f"run.stop_at={newest + 1}"
    run = each_job.train(end, status=STOPPED)
    assert [file.name for file in folder.glob("checkpoints/*")] == [f"step-{newest + 1:06}.h5"]
    assert not list(folder.rglob("*.partial"))
    assert_same_run(run, each_job.train(end, "checkpoint.every=0", into="whole", status=STOPPED))


def test_a_run_killed_during_its_export_only_exports(each_job):
    whole = each_job.train(into="whole")
    shutil.copytree(whole.path, each_job.folder / "killed")
    partial = (each_job.folder / "killed/export").rename(each_job.folder / "killed/export.partial")
    os.truncate(next(partial.glob("*model.safetensors")), 100)
    run = each_job.train(into="killed")
    assert not run.printed_steps()
    assert not partial.exists()
    assert_same_run(run, whole)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_write_keeps_the_last_checkpoint(job, ranks):
    job.set({"checkpoint.keep": 1})
    size = job.train("run.stop_at=2", ranks=ranks, status=STOPPED).checkpoint().stat().st_size

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, size // 2))

    run = job.train(
        ranks=ranks, status=FAILED, preexec_fn=limit_file_size, env=WITHOUT_SHARED_MEMORY
    )
    assert "step-000006.h5" in run.stderr
    assert [file.name for file in run.path.glob("checkpoints/*")] == ["step-000002.h5"]
    assert job.train(ranks=ranks).printed_steps() == [3, 4, 5, 6]


# The disk exists only for this shell. It fills up in the second launch, and grows for the third.
ON_A_SMALL_DISK = """
mkdir disk && mount -t tmpfs -o size="$SIZE" tmpfs disk || exit 9
"$@" run.stop_at=2 >/dev/null
"$@" >/dev/null && exit 8
ls disk/run/checkpoints >left
mount -o remount,size=64m disk && "$@" && cp -r disk/run run
"""


def test_a_full_disk_costs_one_interval(job):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0:
        pytest.skip("needs the right to mount a file system")
    job.set({"checkpoint.every": 2, "checkpoint.keep": 1})
    whole = job.train(into="whole")
    size = sum(file.stat().st_size for file in whole.path.glob("*.*")) + 32_768
    size += whole.checkpoint().stat().st_size * 3 // 2
    launcher = ["unshare", "--mount", "sh", "-c", ON_A_SMALL_DISK, "sh"]
    run = job.train(into="disk/run", launcher=launcher, env={"SIZE": size})
    assert_one_message(run, "step-000004.h5", "No space left on device")
    assert (job.folder / "left").read_text() == "step-000002.h5\n"
    assert run.printed_steps() == [3, 4, 5, 6]
    run.path = job.folder / "run"
    assert_same_run(run, whole)


@pytest.mark.parametrize(
    ("source", "ranks", "device"), [("live", 1, ""), ("live", 2, "early"), ("snapshot", 2, "late")]
)
def test_a_checkpoint_written_beside_training_holds_its_own_update(each_job, source, ranks, device):
    """With few rows and many parameters, an update is quicker than a save."""
    model = describe_model(each_job.folder / "wide", hidden_size=256, intermediate_size=1024)
    each_job.set({"model.path": model, "model.init": "random", "data.seq_len": 2})
    each_job.set({"schedule.steps": 4, "schedule.global_batch": 2, "optimizer.moments": "bf16"})
    each_job.set({"data.valid_files": None, "data.split": 1})
    each_job.set_for("speculator", {"speculator.width": 1024})
    options = {"ranks": ranks, "env": {"LLMTRAIN_TEST_DEVICE": device}}
    run = each_job.train(f"checkpoint.source={source}", "checkpoint.keep_every=2", **options)
    assert ("checkpoint snapshot" in run.stdout) == (source == "snapshot")
    assert run.stdout.index("step 3 ") < run.stdout.index("step-000002.h5")
    stopped = each_job.train("run.stop_at=2", into="stopped", status=STOPPED, **options)
    assert_identical(run.state(2), stopped.state())


def test_a_snapshot_is_planned_only_where_there_is_room(job):
    job.set({"model.path": ROOT / "inputs/shapes/llama-2-7b.json", "model.init": "random"})
    job.set({"data.mock": True, "data.files": None, "data.valid_files": None})
    machine = ["--ranks", 8, "--gpu-gib", 80, "--host-gib"]
    assert "checkpoint snapshot" in job.call("check", *machine, 100).stdout
    assert "checkpoint snapshot" not in job.call("check", *machine, 10).stdout
    job.refused(
        *machine, 10, "checkpoint.source=snapshot", command="check", naming=["host memory", "auto"]
    )


def test_large_arrays_start_on_a_stripe(job):
    model = describe_model(job.folder / "wide", hidden_size=512, intermediate_size=512)
    job.set({"model.path": model, "model.init": "random", "schedule.steps": 2})
    packed = job.train("run.stop_at=1", into="packed", ranks=2, status=STOPPED)
    run = job.train("run.stop_at=1", "checkpoint.stripe_mib=1", ranks=2, status=STOPPED)
    with h5py.File(run.checkpoint()) as file:
        large = [array for array in file["value"].values() if array.nbytes >= 2**20]
        assert {array.id.get_offset() % 2**20 for array in large} == {0}
    assert_identical(run.state(), packed.state())


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def flip_last_bit_of(name):
    def damage(path):
        with h5py.File(path) as file:
            end = file[name].id.get_offset() + file[name].nbytes
        flip_bit(path, end - 4)

    return damage


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "cut off": lambda path: os.truncate(path, path.stat().st_size - 1),
    "bit of a value": flip_last_bit_of("value/blocks.1.qkv.weight.gates"),
    "bit of a moment": flip_last_bit_of("variance/blocks.0.mlp_in.weight.gates"),
    "bit of the header": flip_last_bit_of("header"),
    "bit of the history": flip_last_bit_of("log/train/loss"),
    "bit of the metadata": lambda path: flip_bit(path, path.read_bytes().index(b"format_version")),
    "another update's file": lambda path: shutil.copy(path.with_name("step-000002.h5"), path),
}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    job = tiny_job(tmp_path_factory.mktemp("stopped"), "maskllm")
    run = job.train("checkpoint.every=2", "run.stop_at=4", status=STOPPED)
    assert run.saved_steps() == [2, 4]
    return job, run, job.train(into="whole")


@pytest.fixture
def copy(stopped, tmp_path):
    """The checkpoints of a copy of the stopped run, in a folder of the test's own."""
    return shutil.copytree(stopped[1].path, tmp_path / "run") / "checkpoints"


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(stopped, copy, damage):
    job, _, whole = stopped
    DAMAGE[damage](copy / "step-000004.h5")
    run = job.train(into=copy.parent)
    assert "step-000004.h5: " in run.stdout
    assert run.printed_steps() == [3, 4, 5, 6]
    assert run.saved_steps() == [2, 6]
    assert_same_run(run, whole)


def test_damage_in_one_rank_s_rows_turns_all_ranks_back(stopped, copy):
    DAMAGE["bit of a value"](copy / "step-000004.h5")
    run = stopped[0].train(into=copy.parent, ranks=3)
    assert run.stdout.count("step-000004.h5: /value/blocks.1.qkv.weight.gates") == 1
    assert run.printed_steps() == [3, 4, 5, 6]
    assert (copy / "step-000004.h5.damaged").exists()


@pytest.mark.parametrize("command", [None, "eval"])
@pytest.mark.parametrize("loss", ["damaged", "deleted", "folder deleted"])
def test_a_run_with_no_good_checkpoint_never_starts_afresh(stopped, copy, loss, command):
    for path in list(copy.iterdir()):
        DAMAGE["bit of a value" if loss == "damaged" else "missing"](path)
    if loss == "folder deleted":
        copy.rmdir()
    before = snapshot(copy), (copy.parent / "log.h5").read_bytes()
    run = stopped[0].call(command, into=copy.parent, status=FAILED)
    assert_one_message(run, "step-000004.h5", "new run.dir")
    assert (snapshot(copy), (copy.parent / "log.h5").read_bytes()) == before


def test_a_checkpoint_of_a_later_release_is_refused_by_name(stopped, copy):
    with h5py.File(copy / "step-000004.h5", "r+") as file:
        file.attrs["format_version"] = 99
    stopped[0].refused(into=copy.parent, naming=["step-000004.h5", "99"])


def test_a_checkpoint_describes_itself(stopped):
    run = stopped[1]
    assert read_attributes(run.checkpoint()) == {
        "format": "llmtrain checkpoint",
        "format_version": 1,
        "step": 4,
    }
    with h5py.File(run.checkpoint()) as file:
        assert file["deck"][()].tobytes() == (run.path / "deck.in").read_bytes()
        header = json.loads(file["header"][()].tobytes())
    assert (header["step"], header["rows"], header["tokens"]) == (4, 16, 256)
    assert set(header["fingerprints"]) == {
        "model.path",
        "model.tokenizer",
        "data.files",
        "data.valid_files",
    }


def test_milestones_outlive_the_key_that_made_them(job):
    job.set({"schedule.steps": 9, "checkpoint.every": 1, "checkpoint.keep": 1})
    job.train("checkpoint.keep_every=2", "run.stop_at=5", status=STOPPED)
    assert job.train().saved_steps() == [2, 4, 9]
