"""Decides which plots there are, and which series share one."""

import re
from dataclasses import dataclass, field

from reporting.log import PHASE_MEMORY, PHASE_SECONDS, Run, natural_order

OWN, SPEED, TENSORS = "The recipe's own series", "Speed and memory", "Tensors"
SECTIONS = ["Learning", OWN, SPEED, TENSORS]

# By series, or by what a family's names start with. Any other series is the recipe's own.
KNOWN = {
    "loss": ("Learning", "Loss"),
    "perplexity": ("Learning", "Perplexity"),
    "lr": ("Learning", "Learning rate"),
    "grad_norm": ("Learning", "Gradient norm"),
    "loss_scale": ("Learning", "Loss scale"),
    "tokens_per_second": (SPEED, "Tokens per second"),
    PHASE_SECONDS: (SPEED, "Seconds by phase"),
    PHASE_MEMORY: (SPEED, "GiB of a rank, by phase"),
    "samples_per_second": (SPEED, "Sequences per second"),
    "fill": (SPEED, "Fill: tokens per place in a row"),
    "target_ratio": (SPEED, "Targets per place in a row"),
    "tflops": (SPEED, "TFLOP/s of a rank"),
    "mfu": (SPEED, "Model FLOPs utilisation"),
    "seconds_waited_": (SPEED, "Seconds waited, by axis"),
    "bytes_sent_": (SPEED, "Bytes sent, by axis"),
    "seconds_behind": (SPEED, "Seconds that the slowest rank is behind"),
    "slowest_rank": (SPEED, "The slowest rank"),
    "gpu_memory_gib": (SPEED, "GPU memory, GiB"),
    "gpu_utilisation": (SPEED, "GPU utilisation"),
    "gpu_temperature": (SPEED, "GPU temperature, °C"),
    "gpu_power": (SPEED, "GPU power, W"),
}
NOT_PLOTTED = {"tokens", "seconds", "unix_seconds", "nonfinite_rank"}
# The start, the member and the end of a name such as task_loss_qa or head_2_accuracy.
FAMILIES = [
    rf"({PHASE_SECONDS}|{PHASE_MEMORY}|seconds_waited_|bytes_sent_|task_[a-z]+_)(.+)()",
    r"(.*?_)(\d+)(_.*|)",
]


@dataclass
class Panel:
    start: str  # a series' name, or what comes before the member's in those of a family
    section: str
    title: str
    runs: list[Run]
    members: list[str] = field(default_factory=list)
    end: str = ""


def split_name(name: str) -> tuple[str, str, str]:
    for pattern in FAMILIES:
        if parts := re.fullmatch(pattern, name):
            return parts[1], parts[2], parts[3]
    return name, "", ""


def plan(runs: list[Run]) -> list[Panel]:
    """A single series shows all runs in one plot. A family, such as a loss for each task, gets a
    plot for each run."""
    names = {name for run in runs for group in ("train", "valid") for name in run.names(group)}
    families: dict[tuple[str, str], list[str]] = {(start, ""): [] for start in KNOWN}
    for name in sorted(names - NOT_PLOTTED, key=natural_order):
        start, member, end = split_name(name)
        families.setdefault((start, end), []).extend([member] if member else [])

    def whose(run: Run) -> str:
        return f": {run.name}" if len(runs) > 1 else ""

    panels = []
    for (start, end), members in families.items():
        own_title = (start + end).replace("_", " ").split()
        section, title = KNOWN.get(start + end, (OWN, " ".join(own_title).capitalize()))
        if not members:
            panels.append(Panel(start, section, title, runs))
            continue
        for run in runs:
            order = run.phases() if start == PHASE_MEMORY else members
            panels.append(Panel(start, section, title + whose(run), [run], order, end))
    for end, title in [(".grad_norm", "Gradient norms"), (".std", "Standard deviations")]:
        panels += [
            Panel("", TENSORS, title + whose(run), [run], run.tensors(), end) for run in runs
        ]
    return sorted(panels, key=lambda panel: SECTIONS.index(panel.section))
