"""Runs all that needs a GPU, in stages of under eight minutes, the most important first.

It carries on past a failure, and saves gpu-check.md, .jsonl and .log as it goes, in $OUT or else
runs/gpu-check. The status is 1 if a check failed or a speed missed its target. Build everything
first (cmake --build build), or run it from the archive that scripts/bundle.sh makes.
$PYTHON needs h5py, and torch and transformers for the baselines. It defaults to .venv's if that
has h5py, else to python3.
"""

import argparse
import dataclasses
import importlib.util
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from checklist import FAILED, MISSED, PASSED, SKIPPED, CheckError, Checklist, Output, Result
from gpu_cases import CASES, LAYOUTS, SANITIZED, SMALL, Case, Small
from project import ROOT

STAGE_SECONDS = 465
STOPPED_EARLY = 75
MOCK_DECK = "&model init = 'random' /\n&data mock = T /\n"
MPIRUN_OPTIONS = ["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]

# Heads of 64 and widths that are multiples of 16 take the same fused paths as a real model.
SMALL_SIZES = {
    "vocab_size": 1008,
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_attention_heads", "n_head"], 2),
    **dict.fromkeys(["hidden_size", "n_embd"], 128),
    **dict.fromkeys(["intermediate_size", "n_inner"], 272),
    "num_key_value_heads": 1,
    **dict.fromkeys(["bos_token_id", "eos_token_id"], 0),
}
# Two updates of a full and a short pass. A large eps keeps the step smooth in the gradient.
SMALL_RUN = (
    *("data.seq_len=96", "schedule.steps=2", "schedule.global_batch=3", "schedule.micro_batch=2"),
    *("schedule.lr=1e-3", "optimizer.eps=1e-3"),
)
EXACT = "run.deterministic=T"
MEMORY_LEVELS = [("none", "none"), ("mlp", "moments"), ("block", "state"), ("block", "all")]

Arrays = dict[str, Any]


def memory_keys(recompute: str, offload: str) -> tuple[str, str]:
    return f"memory.recompute={recompute}", f"memory.offload={offload}"


def read_run(folder: Path) -> Arrays:
    """The losses of a run, and the trained arrays and moments of its last checkpoint."""
    import h5py

    with h5py.File(folder / "log.h5") as log:
        arrays = {name: log[name][()] for name in ("train/loss", "valid/loss")}
    with h5py.File(max(folder.glob("checkpoints/step-*.h5"))) as checkpoint:
        for group in ("value", "mean", "variance"):
            names: list[str] = []
            checkpoint[group].visit(names.append)
            items = {f"{group}/{name}": checkpoint[group][name] for name in names}
            arrays |= {name: x[()] for name, x in items.items() if isinstance(x, h5py.Dataset)}
    return {name: values.astype("f8") for name, values in arrays.items() if values.size}


def relative_error(actual: Any, expected: Any) -> float:  # noqa: ANN401
    """Infinite where it would be NaN, which no comparison would notice."""
    difference, size = (math.sqrt((x**2).sum()) for x in (actual - expected, expected))
    if difference == 0:
        return 0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf


def judge_accuracy(actual: Arrays, rounded: Arrays, exact: Arrays) -> Result:
    """Each array may be twice as far from fp32 as the CPU's is in the same precision.

    The constant term is for sums taken in another order, and for approximate exp and log.
    """
    errors = {name: relative_error(actual[name], exact[name]) for name in exact}
    limits = {name: 2 * relative_error(rounded[name], exact[name]) + 1e-3 for name in exact}
    if useless := [name for name in exact if limits[name] >= 1]:
        return Result(f"the CPU's own {useless[0]} is too far from fp32 to judge by", FAILED)
    worst = max(exact, key=lambda name: errors[name] / limits[name])
    note = f"{worst} is off by {errors[worst]:.1e}, of {limits[worst]:.1e} allowed"
    return Result(note, PASSED if errors[worst] <= limits[worst] else FAILED)


def judge_identity(actual: Arrays, expected: Arrays) -> Result:
    if changed := [name for name in expected if relative_error(actual[name], expected[name])]:
        return Result(f"{len(changed)} of {len(expected)} arrays differ: {changed[0]}", FAILED)
    return Result(f"{len(expected)} arrays are identical")


def judge_speed(case: Case, speed: float, peer_speed: float) -> Result:
    if case.relative and not peer_speed:
        return Result("there is no PyTorch figure to compare with", SKIPPED)
    value, unit = (speed / peer_speed, "x PyTorch") if case.relative else (speed, " tokens/s")
    shown = f"{value:.2f}" if case.relative else f"{value:,.0f}"
    note = f"{shown}{unit}; must {case.must:,}, goal {case.goal:,}"
    if peer_speed and not case.relative:
        note += f"; {speed / peer_speed:.2f}x PyTorch"
    return Result(note, PASSED if value >= case.must else MISSED)


class GpuCheck:
    def __init__(self, checks: Checklist, binary: Path, scratch: Path, rehearsal: bool) -> None:
        self.checks, self.binary, self.scratch, self.rehearsal = checks, binary, scratch, rehearsal
        self.finished_runs: dict[object, Arrays] = {}

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def tool(self, name: str) -> str:
        folders = [str(self.binary.parent), *os.get_exec_path(), "/usr/local/cuda/bin"]
        if path := shutil.which(name, path=os.pathsep.join(folders)):
            return path
        raise CheckError(f"{name} is not installed", SKIPPED)

    def launcher(self, ranks: int) -> list[str]:
        return [self.tool("mpirun"), "-n", str(ranks), *MPIRUN_OPTIONS] if ranks > 1 else []

    def shape(self, name: str, small: bool) -> Path:
        path = ROOT / f"inputs/shapes/{name}.json"
        if not small:
            return path
        fields = json.loads(path.read_text())
        path = self.scratch / path.name
        path.write_text(json.dumps({key: SMALL_SIZES.get(key, fields[key]) for key in fields}))
        return path

    def llmtrain(
        self,
        recipe: str,
        shape: Path,
        keys: Sequence[str],
        seconds: float,
        on_gpu: bool = True,
        prefix: Sequence[str] = (),
        status: int = 0,
    ) -> Output:
        deck = self.scratch / "mock.in"
        deck.write_text(MOCK_DECK)
        device = "cuda" if on_gpu and not self.rehearsal else "cpu"
        keys = [f"run.recipe={recipe}", f"run.device={device}", f"model.path={shape}", *keys]
        variables = {"LLMTRAIN_TEST_DEVICE": "late" if on_gpu and self.rehearsal else ""}
        return self.checks.run([*prefix, self.binary, deck, *keys], seconds, variables, status)

    def train_small(
        self,
        case: Small,
        precision: str,
        *keys: str,
        folder: Path | None = None,
        **how: Any,  # noqa: ANN401
    ) -> Path:
        folder = folder or self.new_folder()
        keys = (*SMALL_RUN, *case.keys, f"run.precision={precision}", f"run.dir={folder}", *keys)
        self.llmtrain(case.recipe, self.shape(case.shape, True), keys, **{"seconds": 60, **how})
        return folder

    def trained(self, case: Small, precision: str, *keys: str, on_gpu: bool = True) -> Arrays:
        """Remembered, since several checks compare with the same run."""
        run = (case, precision, keys, on_gpu)
        if run not in self.finished_runs:
            folder = self.train_small(case, precision, *keys, on_gpu=on_gpu)
            self.finished_runs[run] = read_run(folder)
        return self.finished_runs[run]

    def unit_tests(self, layer: str, *options: str, seconds: float = 150, ranks: int = 1) -> Result:
        program = str(self.binary.parent / f"tests/{layer}_tests")
        command = [*self.launcher(ranks), program, "--gtest_color=no", *options]
        variables = {"LLMTRAIN_TEST_DEVICE": "late" if self.rehearsal else "cuda"}
        try:
            text = self.checks.run(command, seconds, variables).text
        except CheckError as error:
            if failed := sorted(set(re.findall(r"\[  FAILED  \] (\S+\.[^\s,]+)", error.output))):
                note = f"{len(failed)} failed, first {failed[0]}"
                raise CheckError(note, output=error.output) from error
            raise
        if "--gtest_list_tests" in options:
            listed = len(re.findall(r"^  \S", text, re.MULTILINE))
            return Result(f"{listed} listed, none run", PASSED if listed else FAILED)
        passed, skipped = (
            len(set(re.findall(rf"\[ +{word} \] (\S+\.\S+)", text))) for word in ("OK", "SKIPPED")
        )
        return Result(f"{passed} passed, {skipped} skipped", PASSED if passed else FAILED)

    def against_cpu(self, case: Small, precision: str, *keys: str, ranks: int = 1) -> Result:
        actual = read_run(self.train_small(case, precision, *keys, prefix=self.launcher(ranks)))
        rounded, exact = (self.trained(case, p, on_gpu=False) for p in (precision, "fp32"))
        return judge_accuracy(actual, rounded, exact)

    def plainly_trained(self, case: Small) -> Arrays:
        return self.trained(case, "bf16", EXACT, *memory_keys(*MEMORY_LEVELS[0]))

    def saving_memory(self, case: Small, level: tuple[str, str]) -> Result:
        actual = self.trained(case, "bf16", EXACT, *memory_keys(*level))
        return judge_identity(actual, self.plainly_trained(case))

    def restarting(self, case: Small) -> Result:
        keys = (EXACT, *memory_keys(*MEMORY_LEVELS[-1]))
        folder = self.train_small(case, "bf16", *keys, "run.stop_at=1", status=STOPPED_EARLY)
        self.train_small(case, "bf16", *keys, folder=folder)
        return judge_identity(read_run(folder), self.plainly_trained(case))

    def sanitized(self, tool: str, case: Small, precision: str) -> Result:
        # NVIDIA's libraries make failing calls on purpose, and their barriers are their own affair.
        options = ["--tool", tool, "--error-exitcode", "1", "--target-processes", "all"]
        own_kernels = ["--kernel-name", "kns=llmtrain"]
        options += ["--report-api-errors", "no"] if tool == "memcheck" else own_kernels
        prefix = [] if self.rehearsal else [self.tool("compute-sanitizer"), *options]
        keys = memory_keys(*MEMORY_LEVELS[-1])
        self.train_small(case, precision, *keys, prefix=prefix, seconds=120)
        return Result("ran without the tool" if self.rehearsal else "no error")

    def benchmark(self, case: Case, seconds: float) -> Result:
        keys = [f"run.dir={self.new_folder()}", *case.overrides()]
        output = self.llmtrain(case.recipe, self.shape(case.shape, self.rehearsal), keys, seconds)
        line = re.findall(r"^tokens_per_second=.*", output.text, re.MULTILINE)[-1]
        figures = {name: float(value) for name, value in re.findall(r"(\w+)=(\S+)", line)}
        figures["host_gib"] = round(output.host_gib, 2)
        losses = re.findall(r"^step \d+ loss=(\S+)", output.text, re.MULTILINE)
        if not losses or not math.isfinite(float(losses[-1])):
            raise CheckError("the last loss is not finite", output=output.text)
        note = (
            f"{figures['tokens_per_second']:,.0f} tokens/s, "
            f"{figures['gflops'] / figures['peak_gflops']:.0%} of the best product rate, "
            f"{figures['memory_gib']:.1f} GiB + {figures['host_gib']:.1f} on the host"
        )
        return Result(note, figures=figures)

    def peer(self, case: Case, micro: int) -> Result:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise CheckError(f"{sys.executable} lacks torch or transformers", SKIPPED)
        command: list[str | Path] = [sys.executable, ROOT / "scripts/torch_peer.py", case.recipe]
        command += [self.shape(case.shape, self.rehearsal), f"--seq={case.seq_len}", "--steps=2"]
        command += [f"--micro={micro}", f"--accum={case.rows // micro}", "--bf16"]
        command += ["--device=cpu"] if self.rehearsal else ["--device=cuda", "--compile"]
        try:
            text = self.checks.run(command, 300).text
        except CheckError as error:
            if "OutOfMemoryError" in error.output:
                raise CheckError("does not fit in the GPU's memory", SKIPPED) from error
            raise
        figures = json.loads(re.findall(r'^\{"tokens_per_second.*', text, re.MULTILINE)[-1])
        note = f"{figures['tokens_per_second']:,.0f} tokens/s, {figures['peak_gib']:.1f} GiB"
        return Result(note, figures=figures)

    def time_case(self, case: Case) -> None:
        check = self.checks.check
        if self.rehearsal:
            micro_batches = case.peer_micro_batches[:1]
            case = dataclasses.replace(
                case, seq_len=32, rows=8, must=0, goal=0, peer_micro_batches=micro_batches
            )
        if case.updates == 1:
            short = dataclasses.replace(case, rows=2)
            check(f"{case.name}, 2 rows to warm up", partial(self.benchmark, short, 170))
        ours = check(case.name, partial(self.benchmark, case, 300))
        if ours.status != PASSED:
            return
        peers = [
            check(f"PyTorch, micro-batch {micro}", partial(self.peer, case, micro))
            for micro in case.peer_micro_batches
        ]
        best = max((peer.figures.get("tokens_per_second", 0) for peer in peers), default=0)
        speed = ours.figures["tokens_per_second"]
        check(f"{case.name}, target", partial(judge_speed, case, speed, best))

    def kernels(self) -> None:
        """the device, every kernel and the decoder against plain references; NCCL on one rank"""
        for layer in ("device", "kernels", "model", "parallel"):
            self.checks.check(f"{layer}_tests", partial(self.unit_tests, layer))

    def updates(self) -> None:
        """whole updates against the CPU's; recomputation, offload and a restart change no bit"""
        check = self.checks.check
        for case in SMALL:
            for precision in case.precisions:
                check(f"{case.name} {precision}", partial(self.against_cpu, case, precision))
        for case in SMALL:
            for level in MEMORY_LEVELS[1:]:
                name = f"{case.name}, recompute {level[0]}, offload {level[1]}"
                check(name, partial(self.saving_memory, case, level))
            check(f"{case.name}, restart", partial(self.restarting, case))

    def huge(self) -> None:
        """kernels on a tensor of more than 2^31 elements"""
        options = ["--gtest_also_run_disabled_tests", "--gtest_filter=*Huge*"]
        options += ["--gtest_list_tests"] if self.rehearsal else []
        self.checks.check(
            "kernels_tests", lambda: self.unit_tests("kernels", *options, seconds=300)
        )

    def ranks(self) -> None:
        """collectives and updates on two ranks: NCCL with two GPUs, MPI with one"""
        tests = partial(self.unit_tests, "parallel", "--gtest_filter=*OnRanks*", ranks=2)
        self.checks.check("parallel_tests", tests)
        for case in SMALL:
            precision = case.precisions[0]
            work = partial(self.against_cpu, case, precision, ranks=2)
            self.checks.check(f"{case.name} {precision}", work)
            for layout in LAYOUTS.get(case, ()):
                self.checks.check(f"{case.name}, {layout}", partial(work, layout))

    def sanitizer(self) -> None:
        """compute-sanitizer on tiny runs"""
        for tool, case, precision in SANITIZED:
            work = partial(self.sanitized, tool, case, precision)
            self.checks.check(f"{tool}, {case.name} {precision}", work)

    def timed(self, stage: str) -> None:
        for case in CASES:
            if case.stage == stage:
                self.time_case(case)


def stages() -> dict[str, tuple[Callable[[GpuCheck], None], str]]:
    """By name and in order, each with its line of help."""
    checks = [GpuCheck.kernels, GpuCheck.updates, GpuCheck.huge, GpuCheck.ranks, GpuCheck.sanitizer]
    table: dict[str, tuple[Callable[[GpuCheck], None], str]]
    table = {check.__name__: (check, check.__doc__ or "") for check in checks}
    for stage in (case.stage for case in CASES):
        names = " and ".join(case.name for case in CASES if case.stage == stage)
        table[stage] = (partial(GpuCheck.timed, stage=stage), f"the speed of {names}")
    return table


def first_line(*command: str | Path) -> str:
    """Exits if the command fails, since then no check could pass."""
    try:
        return subprocess.check_output(command, text=True, timeout=120).partition("\n")[0]
    except (OSError, subprocess.SubprocessError) as error:
        print(f"gpu-check.sh: {error}; it needs a build, and a GPU or --rehearse", file=sys.stderr)
        sys.exit(2)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gpu-check.sh",
        description=__doc__,
        epilog="stages:\n" + "\n".join(f"  {n:12}{text}" for n, (_, text) in stages().items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all")
    parser.add_argument(
        "--rehearse", action="store_true", help="try the script itself: on the CPU, at tiny sizes"
    )
    binary = os.environ.get("LLMTRAIN", ROOT / "build/llmtrain")
    parser.add_argument("--binary", type=Path, default=binary, help="with tests/ beside it")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.stages if name not in stages()]:
        parser.error(f"unknown stage {unknown[0]}; choose from {', '.join(stages())}")
    return args


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running command ends too
    binary = args.binary.absolute()
    machine = "Rehearsal on the CPU, whose figures mean nothing"
    if not args.rehearse:
        query = "--query-gpu=name,memory.total,power.limit,driver_version"
        machine = first_line("nvidia-smi", query, "--format=csv,noheader")
    folder = Path(os.environ.get("OUT") or ROOT / "runs/gpu-check")
    checks = Checklist(folder, "gpu-check", f"{machine}; {first_line(binary, '--version')}")
    with tempfile.TemporaryDirectory() as scratch:
        gpu_check = GpuCheck(checks, binary, Path(scratch), args.rehearse)
        for name in args.stages or stages():
            checks.begin_stage(name, STAGE_SECONDS)
            stages()[name][0](gpu_check)
    print(f"\n{checks.summary()}All output is in {checks.log}")
    return 1 if checks.count(FAILED, MISSED) else 0


if __name__ == "__main__":
    sys.exit(main())
