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

from project import ROOT

SAVES = 5
DECK = """
&run        recipe = 'pretrain', dir = 'run' /
&model      path = '{shape}', init = 'random' /
&data       mock = T, seq_len = 128 /
&schedule   steps = 1000, global_batch = 2 /
&validation every = 0 /
"""
SAVED = re.compile(r"^saved (\S+) \(.* in ([\d.]+)s; training paused for ([\d.]+)s\)", re.MULTILINE)


def time_saves(folder: Path, binary: Path, overrides: list[str]) -> tuple[int, float, float]:
    """Returns a checkpoint's bytes, and the seconds of writing it and of the pause."""
    (folder / "job.in").write_text(DECK.format(shape=ROOT / "inputs/shapes/gpt2-124m.json"))
    saves: list[tuple[str, ...]] = []
    command = [str(binary), "job.in", *overrides]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        # Each is asked for when the last is done, so that none waits for another.
        for line in job.stdout:
            if saved := SAVED.match(line):
                saves.append(saved.groups())
            if saved or line.startswith("step 1 "):
                time.sleep(2)  # for the job to remove the last request, and an old checkpoint
                (folder / "run" / ("do_ckpt" if len(saves) < SAVES else "stop")).touch()
    if len(saves) <= SAVES:
        raise SystemExit(f"llmtrain ended early, with status {job.returncode}")
    writing, pause = (statistics.median(float(save[i]) for save in saves[:SAVES]) for i in (1, 2))
    return (folder / saves[-1][0]).stat().st_size, writing, pause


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the file system to time")
    parser.add_argument("--binary", type=Path, default=ROOT / "build/llmtrain")
    parser.add_argument("overrides", nargs="*", metavar="group.key=value")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = Path(scratch).resolve()
        size, writing, pause = time_saves(folder, arguments.binary.resolve(), arguments.overrides)
        dd = statistics.median(time_dd(size, folder / "zeros") for _ in range(SAVES))
    copy = statistics.median(time_copy(size) for _ in range(SAVES))
    print(f"checkpoint of {size / 2**30:.2f} GiB")
    print(f"pause    {pause:.3f} s; memory copy {copy:.3f} s; ratio {pause / copy:.2f}")
    print(f"writing  {writing:.3f} s; dd {dd:.3f} s; {100 * dd / writing:.0f}% of its rate")


if __name__ == "__main__":
    main()
