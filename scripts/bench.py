#!/usr/bin/env python3
"""Times llmtrain beside PyTorch and `tokenizers` on the same cores, and prints Markdown tables.

    scripts/bench.py                                   every case
    scripts/bench.py maskllm --shapes distilgpt2 --draws 1 --layouts threads

Training takes 4 rows of 512 random tokens per update, in fp32; multitask has its own shape and
rows of 1024. PyTorch runs eager and compiled, each at two micro-batch sizes; ratios are to the
fastest of the four. Build first, keep the machine otherwise idle, and use taskset to choose the
cores.
"""

import argparse
import itertools
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import fetch
from gpu_cases import PUBLISHED_WORK
from project import ROOT, require

ROWS, SEQ_LEN = 4, 512
CASES = ["maskllm", "pretrain", "lora", "lora-mixed", "speculator1", "speculator2", "multitask"]
CASES += ["scaling", "priors", "tokenize", "decode"]
# The speculator's second stage continues so many prompts of 64 tokens, by so many.
PROMPTS, GENERATED = 16, 128
DECODING_PROMPT, DECODED = "The letter arrived on a wet morning in March, and", 128
MULTITASK_SHAPE, MULTITASK_SEQ_LEN = "cpm-ant-plus-small", 1024
# Enough micro-batches to fill a pipeline.
SCALING_ROWS = 16
SCALING_LAYOUTS = ["tensor=1", "tensor={ranks}", "pipeline={ranks}", "context={ranks}"]
PRIORS = ["wanda", "sparsegpt", "sparsegpt_update"]
LAYOUTS = ["threads", "ranks"]
SHAPES = ROOT / "inputs/shapes"
REAL_MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Timing:
    program: str
    tokens_per_second: float
    memory_gib: float
    # Only llmtrain reports these: the model's FLOP rate, and the best rate of matrix products.
    gflops: float = 0.0
    peak_gflops: float = 0.0


def output_of(command: Sequence[str | Path], on_stderr: bool = False) -> str:
    """Runs a command in the project's folder."""
    words = [str(word) for word in command]
    print(f"==> {shlex.join(words)}", file=sys.stderr, flush=True)
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stdout}{result.stderr}That command ended with {result.returncode}.")
    return result.stderr if on_stderr else result.stdout


def run(command: Sequence[str | Path], on_stderr: bool = False) -> str:
    """Returns the last line of output."""
    return output_of(command, on_stderr).rstrip().rpartition("\n")[2]


def figures_in(line: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\S+)", line))


def timing_in(line: str, program: str) -> Timing:
    """`line` ends a run of llmtrain with run.benchmark."""
    figures = figures_in(line)
    names = ["tokens_per_second", "memory_gib", "gflops", "peak_gflops"]
    return Timing(program, *(float(figures[name]) for name in names))


def launcher(layout: str) -> tuple[str, list[str]]:
    """A layout's name in the tables, and the words that go before the binary."""
    if layout == "threads":
        return "llmtrain, 1 rank", []
    options = ["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]
    return f"llmtrain, {CORES} ranks", ["mpirun", "-n", str(CORES), *options]


def recipe_of(case: str) -> str:
    return case.partition("-")[0].rstrip("12")


def seq_len_of(recipe: str) -> int:
    return MULTITASK_SEQ_LEN if recipe == "multitask" else SEQ_LEN


def write_deck(folder: Path, recipe: str, shape: str) -> Path:
    """What all cases share; each adds its data as overrides."""
    deck = folder / "bench.in"
    model = str(SHAPES / f"{shape}.json").replace("'", "''")
    deck.write_text(
        f"&run recipe = '{recipe}', device = 'cpu', precision = 'fp32' /\n"
        f"&model path = '{model}', init = 'random' /\n"
        f"&data seq_len = {seq_len_of(recipe)} /\n"
        f"&schedule steps = 5, global_batch = {ROWS} /\n"
    )
    return deck


def time_llmtrain(
    program: str, words: Sequence[str | Path], recipe: str, shape: str, overrides: Sequence[str]
) -> Timing:
    """`words` end with the binary."""
    overrides = ["run.benchmark=T", "data.mock=T", *overrides]
    with tempfile.TemporaryDirectory() as folder:
        deck = write_deck(Path(folder), recipe, shape)
        line = run([*words, deck, f"run.dir={folder}/run", *overrides])
    return timing_in(line, program)


def time_pytorch(
    case: str, config: Path, length: int, batches: Sequence[tuple[int, int]], bf16: bool = False
) -> list[Timing]:
    """Eager and compiled, at each of `batches`: the rows of a pass, and an update's passes."""
    peer = [sys.executable, str(ROOT / "scripts/torch_peer.py"), case.partition("-")[0]]
    peer += [str(config), f"--seq={length}", *(["--bf16"] if bf16 else [])]
    peer += ["--full-rows"] if case == "lora" else []
    timings = []
    for mode, flags in {"eager": [], "compiled": ["--compile"]}.items():
        for micro, passes in batches:
            figures = json.loads(run([*peer, *flags, f"--micro={micro}", f"--accum={passes}"]))
            program = f"PyTorch {mode}, micro-batch {micro}"
            timings.append(Timing(program, figures["tokens_per_second"], figures["peak_gib"]))
    return timings


def fastest(timings: list[Timing]) -> Timing:
    return max(timings, key=lambda timing: timing.tokens_per_second)


def table(title: str, columns: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(columns) - 1)
    lines = [f"| {' | '.join(cells)} |" for cells in [columns, rule, *rows]]
    return "\n".join([f"### {title}", "", *lines, ""])


def training_table(title: str, ours: list[Timing], peers: list[Timing]) -> str:
    baseline = fastest(peers)
    # A token costs the model the same FLOPs whichever program trains it.
    gflop_per_token = ours[0].gflops / ours[0].tokens_per_second
    peak = max(timing.peak_gflops for timing in ours)
    rows = [
        [
            timing.program,
            f"{timing.tokens_per_second:,.0f}",
            f"{timing.tokens_per_second / baseline.tokens_per_second:.2f}x",
            f"{timing.tokens_per_second * gflop_per_token / peak:.0%}",
            f"{timing.memory_gib:.2f}",
            f"{timing.memory_gib / baseline.memory_gib:.2f}x",
        ]
        for timing in peers + ours
    ]
    share = f"Share of {peak:,.0f} GFLOP/s"
    return table(title, ["Program", "Tokens/s", "Speed", share, "GiB", "Memory"], rows)


def variants_of(args: argparse.Namespace, case: str) -> dict[str, list[str]]:
    """The overrides that give llmtrain the baseline's work, by what they add to its name."""
    if case == "maskllm":
        return {f", draws = {n}": [f"maskllm.draws={n}", *PUBLISHED_WORK] for n in args.draws}
    if case == "speculator1":
        return {"": ["speculator.stage1_steps=5"]}
    if case == "speculator2":
        sizes = [f"speculator.stage2_batch={PROMPTS}", f"speculator.generate_len={GENERATED}"]
        return {"": ["speculator.stage1_steps=0", "speculator.top_k=10", *sizes]}
    lora = ["lora.rank=16", "lora.alpha=32", "lora.targets=all-linear", "lora.dropout=0"]
    if case == "lora":
        return {"": lora, ", micro-batch 1": [*lora, "schedule.micro_batch=1"]}
    return {"": [*lora, "data.mock_lengths=mixed"] if case == "lora-mixed" else ["model.dropout=0"]}


def training_case(args: argparse.Namespace, case: str, shape: str) -> str:
    ours = [
        time_llmtrain(program + suffix, [*launch, args.binary], recipe_of(case), shape, overrides)
        for suffix, overrides in variants_of(args, case).items()
        for program, launch in map(launcher, args.layouts)
    ]
    length = GENERATED if case == "speculator2" else seq_len_of(case)
    # Sixteen examples of mixed length have a few more tokens than four full rows.
    special = {"lora-mixed": [(ROWS, 4)], "speculator2": [(PROMPTS, 1)]}
    batches = special.get(case, [(1, ROWS), (ROWS, 1)])
    peers = time_pytorch(case, SHAPES / f"{shape}.json", length, batches)
    return training_table(f"{case}, {shape}", ours, peers)


def scaling_case(args: argparse.Namespace, shape: str) -> str:
    """A rank on each core in each layout, against one rank on one core."""
    common = ["model.dropout=0", "schedule.steps=3", f"schedule.global_batch={SCALING_ROWS}"]
    one_core: list[str | Path] = ["taskset", "-c", str(min(os.sched_getaffinity(0))), args.binary]
    timings = [time_llmtrain("1 rank, 1 core", one_core, "pretrain", shape, common)]
    for layout in SCALING_LAYOUTS:
        key = layout.format(ranks=CORES)
        name = f"data={CORES}" if key == "tensor=1" else key
        words = [*launcher("ranks")[1], args.binary]
        timings.append(time_llmtrain(name, words, "pretrain", shape, [*common, f"parallel.{key}"]))
    alone = timings[0].tokens_per_second
    rows = [
        [
            t.program,
            f"{t.tokens_per_second:,.0f}",
            f"{t.tokens_per_second / alone:.2f}x",
            f"{t.memory_gib:.2f}",
        ]
        for t in timings
    ]
    return table(f"scaling, {shape}", ["Layout", "Tokens/s", "Speed", "GiB"], rows)


def calibration_seconds(output: str) -> float:
    minutes, seconds = re.findall(r"^prior: .* in (?:(\d+)m)?([\d.]+)s$", output, re.MULTILINE)[0]
    return 60 * int(minutes or 0) + float(seconds)


def priors_case(args: argparse.Namespace, shape: str) -> str:
    model = fetch.download(REAL_MODELS[shape], fetch.CONFIG_FILES + fetch.WEIGHT_FILES)
    calibration = [f"--rows={args.calibration_rows}", f"--seq={SEQ_LEN}"]
    rows = []
    for prior in args.priors:
        peer = [sys.executable, str(ROOT / "scripts/prune_peer.py"), prior, str(model)]
        baseline = json.loads(run([*peer, *calibration]))["seconds"]
        overrides = [f"model.path={model}", "model.init=pretrained", "data.mock=T"]
        overrides += [f"maskllm.prior={prior}", f"maskllm.calibration_rows={args.calibration_rows}"]
        with tempfile.TemporaryDirectory() as folder:
            deck = write_deck(Path(folder), "maskllm", shape)
            overrides += [f"run.dir={folder}/run", "schedule.steps=0"]
            seconds = calibration_seconds(output_of([args.binary, deck, *overrides]))
        rows.append([prior, f"{baseline:.1f}", f"{seconds:.1f}", f"{baseline / seconds:.2f}x"])
    title = f"priors, {shape}, {args.calibration_rows} x {SEQ_LEN} tokens, in seconds"
    columns = ["Prior", "PyTorch", "llmtrain", "Speed"]
    return table(title, columns, rows)


def documents(text: str, size: int) -> Iterator[str]:
    """JSON lines of 16 paragraphs each, repeating the text until they hold `size` bytes."""
    paragraphs = itertools.cycle(text.splitlines(keepends=True))
    while size > 0:
        line = json.dumps({"text": "".join(itertools.islice(paragraphs, 16))}) + "\n"
        size -= len(line)
        yield line


def tokenizing_case(args: argparse.Namespace, shape: str) -> str:
    run([ROOT / "scripts/sample-text.sh"])
    text = (ROOT / "datasets/quickstart.txt").read_text(encoding="utf-8")
    tokenizer = fetch.download(REAL_MODELS[shape], fetch.CONFIG_FILES + fetch.TOKENIZER_FILES)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "documents.jsonl")
        source.write_text("".join(documents(text, args.text_mib << 20)))
        peer = ROOT / "scripts/tokenizers_peer.py"
        baseline = json.loads(run([sys.executable, peer, tokenizer / "tokenizer.json", source]))
        seconds = {"tokenizers, encoding only": baseline["seconds"]}
        deck = write_deck(Path(folder), "pretrain", shape)
        overrides = [f"run.dir={folder}/run", f"data.files={source}"]
        overrides.append(f"model.tokenizer={tokenizer}")
        for layout in args.layouts:
            program, launch = launcher(layout)
            start = time.perf_counter()
            run(
                [*launch, args.binary, "prepare", deck, *overrides, f"data.cache={folder}/{layout}"]
            )
            seconds[f"{program}, whole command"] = time.perf_counter() - start
    rows = [
        [name, f"{t:.2f}", f"{baseline['tokens'] / t:,.0f}", f"{baseline['seconds'] / t:.2f}x"]
        for name, t in seconds.items()
    ]
    title = f"tokenize, {shape}, {args.text_mib} MiB of JSON Lines"
    return table(title, ["Program", "Seconds", "Tokens/s", "Speed"], rows)


def decoding_case(args: argparse.Namespace, shape: str) -> str:
    model = fetch.download(
        REAL_MODELS[shape], fetch.CONFIG_FILES + fetch.WEIGHT_FILES + fetch.TOKENIZER_FILES
    )
    peer = [sys.executable, str(ROOT / "scripts/decode_peer.py"), str(model), DECODING_PROMPT]
    eager = json.loads(run([*peer, f"--tokens={DECODED}"]))
    compiled = json.loads(run([*peer, f"--tokens={DECODED}", "--compile"]))
    speeds = {"Transformers eager": eager, "Transformers compiled": compiled}
    speeds = {name: figures["tokens_per_second"] for name, figures in speeds.items()}
    baseline = max(speeds.values())
    overrides = [f"model.path={model}", "model.init=pretrained", f"generate.tokens={DECODED}"]
    overrides.append(f"generate.prompt='{DECODING_PROMPT}'")
    with tempfile.TemporaryDirectory() as folder:
        command = [args.binary, "generate", write_deck(Path(folder), "pretrain", shape), *overrides]
        runs = [figures_in(run(command, on_stderr=True)) for _ in range(3)]
    speeds["llmtrain"] = max(float(figures["tokens_per_second"]) for figures in runs)
    limit = eager["bytes_per_second"] / eager["weight_bytes"]
    rows = [
        [name, f"{s:.1f}", f"{s / baseline:.2f}x", f"{s / limit:.0%}"] for name, s in speeds.items()
    ]
    share = f"Share of {eager['bytes_per_second'] / 1e9:.0f} GB/s"
    return table(f"decode, {shape}", ["Program", "Tokens/s", "Speed", share], rows)


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    shapes = sorted(file.stem for file in SHAPES.glob("*.json"))
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=list(REAL_MODELS))
    parser.add_argument("--draws", nargs="+", type=int, default=[1, 4], help="for maskllm")
    parser.add_argument(
        "--layouts",
        nargs="+",
        choices=LAYOUTS,
        default=LAYOUTS,
        help="one rank with a thread per core, or a rank per core",
    )
    parser.add_argument("--priors", nargs="+", choices=PRIORS, default=PRIORS)
    parser.add_argument("--calibration-rows", type=int, default=32, help="for priors")
    parser.add_argument("--text-mib", type=int, default=64, help="how much to tokenise")
    binary = os.environ.get("LLMTRAIN", ROOT / "build/llmtrain")
    parser.add_argument("--binary", type=Path, default=binary)
    args = parser.parse_args()
    args.cases = args.cases or CASES
    args.binary = args.binary.resolve()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}; choose from {', '.join(CASES)}")
    if {"priors", "tokenize", "decode"} & set(args.cases) and not set(args.shapes) <= set(
        REAL_MODELS
    ):
        parser.error(f"priors, tokenize and decode need {' or '.join(REAL_MODELS)}")
    if not args.binary.exists():
        parser.error(f"{args.binary} does not exist; run scripts/build.sh")
    return args


def cases_of(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    for case in args.cases:
        for shape in [MULTITASK_SHAPE] if case == "multitask" else args.shapes:
            yield case, shape


def main() -> None:
    args = parse_arguments()
    require("interop", "huggingface_hub", "tokenizers", "torch", "transformers")
    print(f"{CORES} cores of {processor()}\n", flush=True)
    others = {
        "tokenize": tokenizing_case,
        "priors": priors_case,
        "scaling": scaling_case,
        "decode": decoding_case,
    }
    for case, shape in cases_of(args):
        text = others[case](args, shape) if case in others else training_case(args, case, shape)
        print(text, flush=True)


if __name__ == "__main__":
    main()
