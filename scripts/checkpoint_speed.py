#!/usr/bin/env python3
"""Times background checkpoints against a memory copy, and against dd with fsync, of the same size.

The model is GPT-2 124M with random weights, whose state is 1.39 GiB. Figures are medians.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from project import ROOT

SAVES = 5
SECONDS_TO_SETTLE = 3  # after a large file is removed
DECK = """
&run        recipe = 'pretrain', dir = 'run' /
&model      path = '{shape}', init = 'random' /
&data       mock = T, seq_len = 128 /
&schedule   steps = 1000, global_batch = 2 /
&validation every = 0 /
"""
SAVED = re.compile(r"^saved (\S+) \(.* in ([\d.]+)s; training paused for ([\d.]+)s\)")


class Seconds(NamedTuple):
    writing: float
    pause: float
    copy: float
    dd: float


def time_copy(size: int) -> float:
    source, target = memoryview(bytearray(b"s") * size), memoryview(bytearray(b"t") * size)
    start = time.perf_counter()
    target[:] = source
    return time.perf_counter() - start


def time_dd(size: int, file: Path) -> float:
    options = ["bs=4M", f"count={size}", "iflag=count_bytes", "conv=fsync", "status=none"]
    start = time.perf_counter()
    subprocess.run(["dd", "if=/dev/zero", f"of={file}", *options], check=True)
    seconds = time.perf_counter() - start
    file.unlink()
    return seconds


def time_saves(folder: Path, command: list[str]) -> tuple[int, list[Seconds]]:
    """Returns a checkpoint's bytes too. Saves and their peers take turns, beside training."""
    (folder / "job.in").write_text(DECK.format(shape=ROOT / "inputs/shapes/gpt2-124m.json"))
    size = 0
    rounds: list[Seconds] = []
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        for line in job.stdout:
            saved = SAVED.match(line)
            if saved and len(rounds) < SAVES:
                size = (folder / saved[1]).stat().st_size
                time.sleep(SECONDS_TO_SETTLE)
                peers = time_copy(size), time_dd(size, folder / "zeros")
                rounds.append(Seconds(float(saved[2]), float(saved[3]), *peers))
                time.sleep(SECONDS_TO_SETTLE)
            if saved or line.startswith("step 1 "):
                (folder / "run" / ("do_ckpt" if len(rounds) < SAVES else "stop")).touch()
    if len(rounds) < SAVES:
        raise SystemExit(f"llmtrain ended early, with status {job.returncode}")
    return size, rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the file system to time")
    parser.add_argument("--binary", type=Path, default=ROOT / "build/llmtrain")
    parser.add_argument("overrides", nargs="*", metavar="group.key=value")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = Path(scratch).resolve()
        command = [str(arguments.binary.resolve()), "job.in", *arguments.overrides]
        size, rounds = time_saves(folder, command)
    writing, pause, copy, dd = map(statistics.median, zip(*rounds, strict=True))
    print(f"checkpoint of {size / 2**30:.2f} GiB")
    print(f"pause    {pause:.3f} s; memory copy {copy:.3f} s; ratio {pause / copy:.2f}")
    print(f"writing  {writing:.3f} s; dd {dd:.3f} s; {100 * dd / writing:.0f}% of its rate")


if __name__ == "__main__":
    main()
