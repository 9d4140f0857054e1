"""Drives the real binary as a user would, and reads what it leaves behind.

job = Job(tmp_path, {"run.recipe": "pretrain", "model.path": MODELS / "gpt2", ...})
run = job.train("schedule.steps=3", ranks=2)
run.log()["train/loss"], run.state(), read_tensors(run.export)
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import safetensors

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("LLMTRAIN", ROOT / "build/llmtrain")).resolve()
MODELS = ROOT / "tests/fixtures/models"
TOKENIZERS = ROOT / "tests/fixtures/tokenizers"
PUBLIC_DATA = Path(os.environ.get("LLMTRAIN_TEST_DATA") or "/nonexistent")
FAMILIES = ["gpt2", "gpt_bigcode", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "mixtral"]
RECIPES = ["maskllm", "pretrain", "lora", "speculator"]
MODEL_RECIPES = RECIPES[:3]  # whose result is the decoder, changed
ALL_RECIPES = [*RECIPES, "multitask"]  # the last has a model and data of its own, in tasks.py
VOCABULARY = 53  # of the tiny models
NO_LOSS = -100

FINISHED, FAILED, REFUSED, STOPPED = 0, 1, 2, 75

# Only a hang takes this long.
PATIENCE_SECONDS = 120

# With these, a checkpoint's mean gradient is the gradient of its last update.
EXPOSE_GRADIENT = ("optimizer.beta1=0", "optimizer.clip=0")

# All ranks share one busy machine: look for no network, and yield while waiting.
LOCAL_RANKS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OMPI_MCA_orte_execute_quiet": "1",  # Open MPI 5 has the next in its place
    "PRTE_MCA_prte_execute_quiet": "1",
    "OMP_WAIT_POLICY": "passive",
}
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none"]
# For a limit on the size of files, which would also hit those behind MPI's shared memory.
WITHOUT_SHARED_MEMORY = {
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "PMIX_MCA_gds": "hash",
}


def on_rank(rank, shell_command):
    """A launcher that runs the command first, in the process that becomes that rank."""
    return ["sh", "-c", f'[ "$PMIX_RANK" != {rank} ] || {shell_command}; exec "$@"', "sh"]


# Input


def random_ids(count, seed=0, vocabulary=VOCABULARY):
    return np.random.default_rng(seed).integers(vocabulary, size=count)


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_ids(path, ids, scored=None):
    """Writes one document. `scored` marks the tokens whose prediction carries loss."""
    record = {"input_ids": np.asarray(ids).tolist()}
    if scored is not None:
        record["labels"] = np.where(scored, ids, NO_LOSS).tolist()
    return write_records(path, [record])


def copy_model(family, folder, **changed_fields):
    """A copy of a tiny model that a test may alter."""
    shutil.copytree(MODELS / family, folder)
    (folder / "config.json").write_text(json.dumps(read_config(folder) | changed_fields, indent=2))
    return folder


def describe_model(folder, family="llama", tokenizer=None, **changed_fields):
    """A model without weights, for model.init = 'random'; sized for the tokenizer if given one."""
    folder.mkdir()
    config = read_config(MODELS / family)
    if tokenizer:
        shutil.copytree(TOKENIZERS / tokenizer, folder, dirs_exist_ok=True)
        config["vocab_size"] = 431
    (folder / "config.json").write_text(json.dumps(config | changed_fields, indent=2))
    return folder


def namelist(settings):
    """A deck with one key to a line, from {"group.key": value}. None leaves a key out."""

    def spell(value):
        if isinstance(value, list):
            return ", ".join(map(spell, value))
        return f"'{value}'" if isinstance(value, str | Path) else str(value)

    groups = {}
    for name, value in settings.items():
        group, key = name.split(".")
        if value is not None:
            groups.setdefault(group, []).append(f"  {key} = {spell(value)}\n")
    return "".join(f"&{group}\n{''.join(lines)}/\n" for group, lines in groups.items())


# Output


def read_config(model):
    return json.loads((model / "config.json").read_text())


def read_arrays(path):
    """Every dataset of an HDF5 file, by its path without the first slash."""
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}


def read_documents(dataset, column="tokens"):
    """A column of a prepared dataset, as a list for each document."""
    arrays = read_arrays(dataset)
    return [part.tolist() for part in np.split(arrays[column], arrays["offsets"][1:-1])]


def read_attributes(path, of="/"):
    with h5py.File(path) as file:
        return {
            name: value.decode() if isinstance(value, bytes) else value
            for name, value in file[of].attrs.items()
        }


def _stored_tensors(model):
    for file in sorted(model.glob("*.safetensors")):
        yield from safetensors.deserialize(file.read_bytes())


def read_tensors(model):
    """The weights in a model's folder, widened to float32."""

    def widen(tensor):
        if tensor["dtype"] == "BF16":
            return (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
        return np.frombuffer(tensor["data"], {"F32": "<f4", "F16": "<f2"}[tensor["dtype"]])

    return {
        name: widen(tensor).astype(np.float32).reshape(tensor["shape"])
        for name, tensor in _stored_tensors(model)
    }


def read_types(model):
    return {name: tensor["dtype"] for name, tensor in _stored_tensors(model)}


_GPT2_NAMES = {
    "token_embedding": ["wte"],
    "position_embedding": ["wpe"],
    "attention_norm": ["ln_1"],
    "qkv": ["attn.c_attn"],
    "attention_out": ["attn.c_proj"],
    "mlp_norm": ["ln_2"],
    "mlp_in": ["mlp.c_fc"],
    "mlp_out": ["mlp.c_proj"],
    "final_norm": ["ln_f"],
}
_NEOX_NAMES = {
    "token_embedding": ["embed_in"],
    "attention_norm": ["input_layernorm"],
    "qkv": ["attention.query_key_value"],
    "attention_out": ["attention.dense"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp_in": ["mlp.dense_h_to_4h"],
    "mlp_out": ["mlp.dense_4h_to_h"],
    "final_norm": ["final_layer_norm"],
}
_LLAMA_NAMES = {
    "token_embedding": ["embed_tokens"],
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "attention_out": ["self_attn.o_proj"],
    "router": ["block_sparse_moe.gate"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp_in": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp_out": ["mlp.down_proj"],
    "final_norm": ["norm"],
}
_EXPERT_NAMES = {"mlp_in": ["w1", "w3"], "mlp_out": ["w2"]}


def _interleaved_heads(config):
    """How many heads take turns in the family's qkv tensor; 1 leaves the order as it is."""
    if config["model_type"] == "gpt_neox":
        return config["num_attention_heads"]
    return 1 if config.get("multi_query", True) else config["n_head"]


def as_stored(parameters, config):
    """Renames, splits, reorders and transposes a checkpoint's parameters into Hugging Face's."""
    family = config["model_type"]
    start, block, names = {
        "gpt2": ("transformer.", "h", _GPT2_NAMES),
        "gpt_bigcode": ("transformer.", "h", _GPT2_NAMES),
        "gpt_neox": ("gpt_neox.", "layers", _NEOX_NAMES),
    }.get(family, ("model.", "layers", _LLAMA_NAMES))
    tensors = {}
    for name, values in parameters.items():
        layer, expert, place, role = re.fullmatch(
            r"(?:blocks\.(\d+)\.)?(?:experts\.(\d+)\.)?(\w+)\.?(\w*)", name
        ).groups()
        if place == "head":
            tensors["embed_out.weight" if family == "gpt_neox" else "lm_head.weight"] = values
            continue
        prefix = f"{start}{block}.{layer}." if layer else start
        if expert:
            prefix += f"block_sparse_moe.experts.{expert}."
        modules = (_EXPERT_NAMES if expert else names)[place]
        shares = np.ones(len(modules), int)
        if len(modules) == 3:
            shares[0] = config["num_attention_heads"] // config["num_key_value_heads"]
        outputs = values[0] if role in ("gain", "bias") else values
        if place == "qkv" and (heads := _interleaved_heads(config)) > 1:
            outputs = outputs.reshape(3, heads, -1).swapaxes(0, 1).reshape(outputs.shape)
        pieces = np.split(outputs, shares.cumsum()[:-1] * len(outputs) // shares.sum())
        for module, piece in zip(modules, pieces, strict=True):
            stored_name = f"{prefix}{module}.{'bias' if role == 'bias' else 'weight'}"
            tensors[stored_name] = piece.T if family == "gpt2" and role == "weight" else piece
    return tensors


def snapshot(folder):
    """Equal before and after a command only if the command wrote nothing under the folder."""
    return {
        path.relative_to(folder): (path.stat().st_mtime_ns, path.read_bytes())
        if path.is_file()
        else None
        for path in folder.rglob("*")
    }


@dataclass
class Run:
    """A command that has ended, and the run's folder that it worked on."""

    status: int
    stdout: str
    stderr: str
    path: Path

    @property
    def export(self):
        return self.path / "export"

    @property
    def model(self):
        """The export that is a whole model."""
        merged = self.export / "merged"
        return merged if merged.exists() else self.export

    def log(self):
        return read_arrays(self.path / "log.h5")

    def history(self):
        """The series of the log that depend on neither the clock nor the layout."""
        other = re.compile("second|tflops|mfu|bytes_sent|gpu_|memory_|_rank|restarts/")
        return {name: values for name, values in self.log().items() if not other.search(name)}

    def saved_steps(self):
        return sorted(int(file.stem[5:]) for file in self.path.glob("checkpoints/step-*.h5"))

    def checkpoint(self, step=None):
        step = self.saved_steps()[-1] if step is None else step
        return self.path / f"checkpoints/step-{step:06}.h5"

    def state(self, step=None):
        """The trained arrays and their moments in a checkpoint, by default the newest."""
        arrays = read_arrays(self.checkpoint(step))
        return {name: arrays[name] for name in arrays if re.match("(value|mean|variance)/", name)}

    def arrays(self, group, step=None):
        """One group of the state ("value", "mean" or "variance"), by parameter."""
        return {
            name.removeprefix(f"{group}/"): values
            for name, values in self.state(step).items()
            if name.startswith(f"{group}/")
        }

    def printed_steps(self):
        return [int(step) for step in re.findall(r"^step (\d+) ", self.stdout, re.MULTILINE)]

    def figures(self):
        """The name=number pairs of the last line, which is how eval and a benchmark end."""
        pairs = (word.split("=") for word in self.stdout.splitlines()[-1].split())
        return {name: float(value) for name, value in pairs}


# Comparisons


def assert_identical(actual, expected):
    assert expected
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].tobytes() == expected[name].tobytes(), f"{name} differs"


def assert_agree(actual, expected, tolerance=1e-4):
    """Each array differs from its peer by at most `tolerance` of the peer's norm."""
    assert expected
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        difference = np.linalg.norm(actual[name].astype(np.float64) - wanted)
        assert difference <= tolerance * np.linalg.norm(wanted.astype(np.float64)), name


def assert_same_run(actual, expected):
    """Bit for bit: the history, the newest checkpoint and any export."""
    assert_identical(actual.history(), expected.history())
    assert_identical(actual.state(), expected.state())
    if expected.export.exists():
        assert_identical(read_tensors(actual.export), read_tensors(expected.export))


def assert_same_losses(actual, expected):
    """To rounding."""
    for name in ("train/loss", "valid/loss"):
        np.testing.assert_allclose(actual.log()[name], expected.log()[name], rtol=1e-5)


def assert_one_message(run, *fragments):
    assert len(run.stderr.splitlines()) == 1, run.stderr
    for fragment in fragments:
        assert str(fragment) in run.stderr


# Running


class Process:
    """A command under way. As a context, it leaves nothing running."""

    def __init__(self, words, cwd, run_folder, env=None, **options):
        self.words = [str(word) for word in words]
        self.run_folder = run_folder
        self._files = contextlib.ExitStack()
        self._stdout, self._stderr = (
            self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            for _ in range(2)
        )
        self.child = subprocess.Popen(
            self.words,
            cwd=cwd,
            env=os.environ | LOCAL_RANKS | {k: str(v) for k, v in (env or {}).items()},
            **{"stdin": subprocess.DEVNULL, "stdout": self._stdout, "stderr": self._stderr}
            | options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # A launcher takes its ranks with it only if it gets the chance.
        self.child.send_signal(signal.SIGKILL if self.words[0] == str(BINARY) else signal.SIGTERM)
        self.child.wait()
        self._files.close()

    @staticmethod
    def _read(file):
        return os.pread(file.fileno(), 1 << 28, 0).decode(errors="replace")

    def _report(self, problem):
        output = self._read(self._stdout)[-3000:] + self._read(self._stderr)[-3000:]
        return f"{problem}: {' '.join(self.words)}\n{output}"

    def wait_until(self, condition, pause=0.002):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            has_ended = self.child.poll() is not None
            if condition():
                return
            assert not has_ended, self._report("ended while the test waited")
            assert time.monotonic() < deadline, self._report("waited in vain")
            time.sleep(pause)

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.output())

    def output(self):
        return self._read(self._stdout)

    def errors(self):
        return self._read(self._stderr)

    def ranks(self):
        """The processes that mpirun has started so far."""
        with contextlib.suppress(OSError):
            lists = Path(f"/proc/{self.child.pid}/task").glob("*/children")
            return [int(pid) for children in lists for pid in children.read_text().split()]
        return []

    def suspend_ranks(self, seconds):
        pids = self.ranks() or [self.child.pid]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(seconds)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)

    def peak_resident_bytes(self):
        """Waits for the end. The kernel's own count would include this process, which forked it."""
        status, peak = Path(f"/proc/{self.child.pid}/status"), 0
        while self.child.poll() is None:
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status.read_text()))])
            time.sleep(0.002)
        return peak * 1024

    def finish(self, status=FINISHED):
        """Waits for the end, which must have this exit status unless that is None."""
        actual = self.child.wait(PATIENCE_SECONDS)
        assert status in (actual, None), self._report(f"exit status {actual}, not {status}")
        return Run(actual, self._read(self._stdout), self._read(self._stderr), self.run_folder)


class Job:
    """A deck, job.in, in the working folder of its commands."""

    def __init__(self, folder, settings):
        self.folder = folder
        self.deck = folder / "job.in"
        self.settings = {"run.device": "cpu"}
        self.set(settings)

    def set(self, settings):
        """Edits the deck."""
        self.settings |= settings
        self.deck.write_text(namelist(self.settings))

    def set_for(self, recipe, settings):
        """Edits the deck if it is of that recipe."""
        self.set(settings if self.settings["run.recipe"] == recipe else {})

    def place(self, key):
        """FILE:LINE of a key in the deck."""
        group, name = key.split(".")
        text = self.deck.read_text()
        before = text[: text.index(f"  {name} =", text.index(f"&{group}\n"))]
        return f"{self.deck.name}:{len(before.splitlines()) + 1}"

    def start(self, *overrides, command=None, into=None, ranks=1, launcher=(), deck=None, **more):
        """Starts the main job or another command. `into` overrides run.dir.

        `launcher` holds words to put before the binary; `more` goes to Process.
        """
        launcher = [*MPIRUN, "-n", ranks, *launcher] if ranks > 1 else launcher
        words = [*launcher, BINARY, *filter(None, [command]), deck or self.deck.name, *overrides]
        if into:
            words.append(f"run.dir={into}")
        folder = self.folder / (into or self.settings.get("run.dir") or "runs/job")
        return Process(words, self.folder, folder, **more)

    def train(self, *overrides, status=FINISHED, **options):
        with self.start(*overrides, **options) as process:
            return process.finish(status)

    def call(self, command, *overrides, **options):
        return self.train(*overrides, command=command, **options)

    def refused(self, *overrides, naming, **options):
        """Expects status 2 and one message with these fragments, and that no file changes."""
        before = snapshot(self.folder)
        run = self.train(*overrides, status=REFUSED, **options)
        assert_one_message(run, *naming)
        assert not run.printed_steps()
        assert snapshot(self.folder) == before
        return run


def llmtrain(*words, status=FINISHED, cwd=ROOT, **options):
    """Runs the binary with just these arguments."""
    with Process([BINARY, *words], cwd, None, **options) as process:
        return process.finish(status)


def valid_ids(job):
    return json.loads((job.folder / "valid.jsonl").read_text())["input_ids"]


def tiny_job(folder, recipe, family="llama"):
    """Six updates on random ids. A pass over train.jsonl is ten rows, or two and a half updates."""
    write_ids(folder / "train.jsonl", random_ids(10 * 16 + 1, seed=1))
    write_ids(folder / "valid.jsonl", random_ids(9 * 16 + 6, seed=2))
    job = Job(
        folder,
        {
            "run.recipe": recipe,
            "model.path": MODELS / family,
            "data.files": "train.jsonl",
            "data.valid_files": "valid.jsonl",
            "data.seq_len": 16,
            "schedule.steps": 6,
            "schedule.global_batch": 4,
            "schedule.lr": 0.002,
        },
    )
    job.set_for("lora", {"data.packing": "stream", "lora.rank": 3, "lora.merge": True})
    job.set_for("speculator", {"speculator.prompt_len": 4, "speculator.generate_len": 7})
    return job
