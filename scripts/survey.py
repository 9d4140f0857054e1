#!/usr/bin/env python3
"""Times llmtrain on shapes that it was not tuned to, and prints Markdown tables.

    scripts/survey.py                      every table
    scripts/survey.py rows --pytorch       one, with the faster of eager and compiled PyTorch

Training is compared with the machine's best matrix product, and the other commands at two sizes
with each other and with the disk. Build first, and keep the machine otherwise idle.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from bench import (
    CORES,
    Timing,
    fastest,
    launcher,
    processor,
    run,
    table,
    time_pytorch,
    timing_in,
)
from checkpoint_speed import time_dd
from gpu_cases import PUBLISHED_WORK
from project import ROOT, require

VOCABULARY, ROWS, SEQ_LEN = 16001, 4, 512
DECK = f"""
&run      recipe = 'pretrain', device = 'cpu', precision = 'fp32' /
&model    family = 'llama', vocabulary = {VOCABULARY}, width = 640, heads = 10, layers = 6,
          positions = 8192, dropout = 0 /
&data     mock = T, seq_len = {SEQ_LEN} /
&schedule steps = 6, global_batch = {ROWS} /
"""


@dataclass(frozen=True)
class Work:
    """What llmtrain and PyTorch both do."""

    recipe: str = "pretrain"  # by PyTorch's name for it
    model: tuple[str, ...] = ()
    rows: int = ROWS
    seq_len: int = SEQ_LEN
    bf16: bool = False


@dataclass(frozen=True)
class Case:
    work: Work = Work()
    keys: tuple[str, ...] = ()
    has_peer: bool = True

    def overrides(self) -> list[str]:
        sizes = [f"schedule.global_batch={self.work.rows}", f"data.seq_len={self.work.seq_len}"]
        return [*self.work.model, *sizes, *self.keys]


def family(name: str) -> Work:
    return Work(model=(f"model.family={name}",))


def sized(width: int, heads: int, layers: int) -> Work:
    return Work(model=(f"model.width={width}", f"model.heads={heads}", f"model.layers={layers}"))


def alone(*keys: str) -> Case:
    return Case(keys=keys, has_peer=False)


# Without them, PyTorch's bf16 is no baseline worth the wait.
HAS_BF16_PRODUCTS = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
OTHER_FAMILIES = ["gpt2", "gpt_bigcode", "gpt_neox", "mistral", "qwen2", "qwen3", "mixtral"]
TRAINING = {
    "families": {"llama": Case()} | {name: Case(family(name)) for name in OTHER_FAMILIES},
    "rows": {
        f"rows of {length}": Case(Work(rows=rows, seq_len=length))
        for length, rows in [(64, 32), (256, 8), (2048, 1), (8192, 1)]
    },
    "widths": {
        f"width {sizes[0]}": Case(sized(*sizes))
        for sizes in [(128, 4, 6), (320, 5, 6), (2048, 16, 2)]
    },
    "precisions": {
        "bf16": Case(Work(bf16=True), ("run.precision=bf16",), has_peer=HAS_BF16_PRODUCTS),
        "fp16": alone("run.precision=fp16"),
        "fp8": alone("run.precision=fp8"),
    },
    "recipes": {
        "MaskLLM, as published": Case(Work("maskllm"), ("run.recipe=maskllm", *PUBLISHED_WORK)),
        "MaskLLM, defaults": alone("run.recipe=maskllm", "maskllm.prior=magnitude"),
        "LoRA": Case(Work("lora"), ("run.recipe=lora",)),
        "speculator, stage 1": Case(
            Work("speculator1"), ("run.recipe=speculator", "speculator.stage1_steps=6")
        ),
    },
    "options": {
        "Muon": alone("optimizer.kind=muon"),
        "dropout": alone("model.dropout=0.1"),
        "recomputed blocks": alone("memory.recompute=block"),
    },
    "ranks": {
        "data": Case(keys=("parallel.tensor=1",)),
        "fully sharded": Case(keys=("parallel.shard=full",)),
        "tensor": Case(keys=(f"parallel.tensor={CORES}",)),
        "pipeline": Case(keys=(f"parallel.pipeline={CORES}",)),
        "context": Case(keys=(f"parallel.context={CORES}",)),
        "expert": Case(family("mixtral"), (f"parallel.expert={CORES}",)),
    },
}
TABLES = [*TRAINING, "commands"]


class Survey:
    def __init__(self, binary: Path, folder: Path, with_pytorch: bool) -> None:
        self.binary, self.folder, self.deck = binary, folder, folder / "survey.in"
        self.with_pytorch = with_pytorch
        self.baselines: dict[Work, Timing] = {}
        self.deck.write_text(DECK)

    def baseline(self, work: Work) -> Timing:
        """PyTorch takes the rows in one pass, and the configuration that llmtrain exports."""
        if work not in self.baselines:
            with tempfile.TemporaryDirectory(dir=self.folder) as folder:
                run([self.binary, self.deck, *work.model, "schedule.steps=0", f"run.dir={folder}"])
                config = Path(folder, "export/config.json")
                both = time_pytorch(work.recipe, config, work.seq_len, [(work.rows, 1)], work.bf16)
            self.baselines[work] = fastest(both)
        return self.baselines[work]

    def time_case(self, case: Case, layout: str = "threads") -> Timing:
        program, launch = launcher(layout)
        line = run([*launch, self.binary, self.deck, *case.overrides(), "run.benchmark=T"])
        return timing_in(line, program)

    def training(self, name: str) -> str:
        rows = []
        for title, case in TRAINING[name].items():
            ours = self.time_case(case, "ranks" if name == "ranks" else "threads")
            row = [title, f"{ours.tokens_per_second:,.0f}", f"{ours.gflops / ours.peak_gflops:.0%}"]
            row += [f"{ours.memory_gib:.2f}", "", ""]
            if self.with_pytorch and case.has_peer:
                peer = self.baseline(case.work)
                row[-2] = f"{ours.tokens_per_second / peer.tokens_per_second:.2f}x"
                row[-1] = f"{ours.memory_gib / peer.memory_gib:.2f}x"
            rows.append(row)
        columns = ["Case", "Tokens/s", "Share of the product rate", "GiB", "Speed", "Memory"]
        return table(name, columns, rows)

    def measure(self, *words: str | Path) -> tuple[float, float]:
        """The seconds and peak GiB of a command."""
        start = time.perf_counter()
        child = subprocess.Popen([self.binary, *words], cwd=self.folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 75):
            sys.exit(f"llmtrain {' '.join(map(str, words))} failed")
        return time.perf_counter() - start, usage.ru_maxrss / 2**20

    def write_ids(self, name: str, records: int) -> str:
        with (self.folder / name).open("w") as file:
            for _ in range(records):
                print(
                    json.dumps({"input_ids": random.choices(range(VOCABULARY), k=513)}), file=file
                )
        return name

    def commands_at(self, scale: int) -> dict[str, tuple[float, float]]:
        """The model, or else the data, grows with `scale`."""
        corpus = self.write_ids(f"corpus{scale}.jsonl", 4000 * scale)
        few = [f"data.files={self.write_ids('few.jsonl', 4)}", "data.split=1"]
        held_out = [
            *few[:1],
            f"data.valid_files={self.write_ids(f'valid{scale}.jsonl', 8 * scale)}",
        ]
        sizes = [f"model.layers={6 * scale}", f"model.vocabulary={VOCABULARY * scale}"]
        job = [self.deck.name, *sizes, *few, f"run.dir=run{scale}", "data.seq_len=16"]
        figures = {
            "check": self.measure("check", *job),
            "prepare": self.measure("prepare", self.deck, f"data.files={corpus}"),
            "eval": self.measure("eval", self.deck, *held_out),
            "one short update, saved": self.measure(*job, "run.stop_at=1"),
            "restart, one more, saved": self.measure(*job, "run.stop_at=2"),
            "export": self.measure("export", *job),
        }
        size = max(self.folder.glob(f"run{scale}/checkpoints/*.h5")).stat().st_size
        figures["dd of the checkpoint's size"] = time_dd(size, self.folder / "zeros"), 0
        loader = self.folder / "load.in"
        loader.write_text(f"&run recipe = 'pretrain' /\n&model path = 'run{scale}/export' /\n")
        (self.folder / "two.jsonl").write_text('{"input_ids": [1, 2]}')
        scored = [few[0], "data.valid_files=two.jsonl", "data.seq_len=16"]
        return figures | {"load the export": self.measure("eval", loader, *scored)}

    def commands(self) -> str:
        small, large = self.commands_at(1), self.commands_at(10)
        rows = [[name, *(f"{x:.2f}" for x in (*small[name], *large[name]))] for name in small]
        return table("commands", ["Command", "Seconds", "GiB", "At 10x, seconds", "GiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--pytorch", action="store_true", help="where it does the same work")
    parser.add_argument("--binary", type=Path, default=ROOT / "build/llmtrain")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"unknown table {unknown.pop()}; choose from {', '.join(TABLES)}")
    if args.pytorch:
        require("interop", "torch", "transformers")
    print(f"{CORES} cores of {processor()}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        survey = Survey(args.binary.resolve(), Path(folder), args.pytorch)
        for name in args.tables or TABLES:
            print(survey.commands() if name == "commands" else survey.training(name), flush=True)


if __name__ == "__main__":
    main()
