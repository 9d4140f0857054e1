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
from collections.abc import Sequence
from pathlib import Path

from bench import CORES, figures_in, launcher, processor, run, table
from checkpoint_speed import time_dd
from project import ROOT, require

VOCABULARY = 16001
DECK = f"""
&run      recipe = 'pretrain', device = 'cpu', precision = 'fp32' /
&model    family = 'llama', vocabulary = {VOCABULARY}, width = 640, heads = 10, layers = 6,
          positions = 8192, dropout = 0 /
&data     mock = T, seq_len = 512 /
&schedule steps = 4, global_batch = 4 /
"""
FAMILIES = ["gpt2", "gpt_bigcode", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "mixtral"]
TRAINING = {
    "families": {family: [f"model.family={family}"] for family in FAMILIES},
    "rows": {
        f"rows of {length}": [f"data.seq_len={length}", f"schedule.global_batch={rows}"]
        for length, rows in [(64, 32), (256, 8), (2048, 1), (8192, 1)]
    },
    "widths": {
        f"width {width}": [f"model.width={width}", f"model.heads={heads}", f"model.layers={layers}"]
        for width, heads, layers in [(128, 4, 6), (320, 5, 6), (2048, 16, 2)]
    },
    "precisions": {name: [f"run.precision={name}"] for name in ["bf16", "fp16", "fp8"]},
    "options": {
        "Muon": ["optimizer.kind=muon"],
        "dropout": ["model.dropout=0.1"],
        "recomputed blocks": ["memory.recompute=block"],
        "LoRA": ["run.recipe=lora"],
        "MaskLLM, defaults": ["run.recipe=maskllm", "maskllm.prior=magnitude"],
    },
    "ranks": {
        name: [f"parallel.{key}"]
        for name, key in {
            "data": "tensor=1",
            "fully sharded": "shard=full",
            "tensor": f"tensor={CORES}",
            "pipeline": f"pipeline={CORES}",
            "context": f"context={CORES}",
        }.items()
    }
    | {"expert": [f"parallel.expert={CORES}", "model.family=mixtral"]},
}
WITH_A_PEER = ["families", "rows", "widths"]
TABLES = [*TRAINING, "commands"]


class Survey:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder, self.deck = binary, folder, folder / "survey.in"
        self.deck.write_text(DECK)

    def pytorch_speed(self, keys: Sequence[str]) -> float:
        """On the configuration that llmtrain exports for these keys."""
        sizes = {"data.seq_len": "512", "schedule.global_batch": "4"}
        sizes |= dict(key.split("=") for key in keys)
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            run([self.binary, self.deck, *keys, "schedule.steps=0", f"run.dir={folder}"])
            peer = [sys.executable, f"{ROOT}/scripts/torch_peer.py", "pretrain"]
            peer += [f"{folder}/export/config.json", f"--seq={sizes['data.seq_len']}"]
            peer += [f"--micro={sizes['schedule.global_batch']}", "--accum=1"]
            lines = [run(peer), run([*peer, "--compile"])]
        return max(float(json.loads(line)["tokens_per_second"]) for line in lines)

    def training(self, name: str, with_peer: bool) -> str:
        launch = launcher("ranks" if name == "ranks" else "threads")[1]
        rows = []
        for case, keys in TRAINING[name].items():
            line = run([*launch, self.binary, self.deck, *keys, "run.benchmark=T"])
            figures = {key: float(value) for key, value in figures_in(line).items()}
            speed, share = figures["tokens_per_second"], figures["gflops"] / figures["peak_gflops"]
            ratio = f"{speed / self.pytorch_speed(keys):.2f}x" if with_peer else ""
            rows.append([case, f"{speed:,.0f}", f"{share:.0%}", ratio, f"{figures['memory_gib']}"])
        return table(name, ["Case", "Tokens/s", "Share of the product rate", "Speed", "GiB"], rows)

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
    parser.add_argument("--pytorch", action="store_true", help=f"for {', '.join(WITH_A_PEER)}")
    parser.add_argument("--binary", type=Path, default=ROOT / "build/llmtrain")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"unknown table {unknown.pop()}; choose from {', '.join(TABLES)}")
    if args.pytorch:
        require("interop", "torch", "transformers")
    print(f"{CORES} cores of {processor()}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        survey = Survey(args.binary.resolve(), Path(folder))
        for name in args.tables or TABLES:
            with_peer = args.pytorch and name in WITH_A_PEER
            text = survey.commands() if name == "commands" else survey.training(name, with_peer)
            print(text, flush=True)


if __name__ == "__main__":
    main()
