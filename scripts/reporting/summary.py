"""The report's tables, as rows of text whose first row is the heading."""

import time
from collections.abc import Iterator

import numpy as np

from reporting.log import PHASE_MEMORY, PHASE_SECONDS, TENSOR_STATISTICS, Run, natural_order

Table = list[list[str]]
Rows = Iterator[tuple[str, str]]

RECENT_UPDATES = 10
FIRST = ("loss", "perplexity")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes = int(seconds // 60)
    if minutes < 60:
        return f"{minutes}m{int(seconds % 60):02}s"
    return f"{minutes // 60}h{minutes % 60:02}m"


def some_steps(steps: list[float]) -> str:
    return ", ".join(f"{step:.0f}" for step in steps[:3]) + (", ..." if len(steps) > 3 else "")


def progress(run: Run) -> Rows:
    for key in ("run.recipe", "model.path"):
        if run.settings.get(key):
            yield key.replace("run.", "").replace(".path", ""), run.settings[key]
    yield "layout", ", ".join(f"{k} {n}" for k, n in run.layout.items() if n > 1 or k == "ranks")
    length = run.settings.get("schedule.steps")
    yield "updates", f"{run['train/step'].max(initial=0):.0f}" + (f" of {length}" if length else "")
    yield "tokens", f"{run['train/tokens'].max(initial=0):,.0f}"
    if len(times := run.finite("train/unix_seconds")):
        yield "last update", time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(times[-1]))


def quality(run: Run) -> Rows:
    if len(losses := run.finite("train/loss")):
        yield "training loss, first", f"{losses[0]:.4f}"
        yield f"training loss, last {RECENT_UPDATES}", f"{losses[-RECENT_UPDATES:].mean():.4f}"
    for name in sorted(run.names("valid"), key=lambda n: (n not in FIRST, natural_order(n))):
        if len(values := run.finite(f"valid/{name}")):
            yield f"validation {name}", f"{values[-1]:.4f}"


def cost(run: Run) -> Rows:
    if len(speeds := run.finite("train/tokens_per_second")):
        yield "tokens/s, median", f"{np.median(speeds):,.0f}"
    if total := run.finite("train/seconds").sum():
        yield "time in updates", duration(total)
        for phase in run.phases():
            yield f"  {phase}", f"{run.finite(f'train/{PHASE_SECONDS}{phase}').sum() / total:.1%}"
    memory = [run.finite(f"train/{PHASE_MEMORY}{phase}").max(initial=0) for phase in run.phases()]
    if memory:
        yield "memory of a rank", f"{max(memory):.2f} GiB"


def incidents(run: Run) -> Rows:
    steps = run["restarts/step"].tolist()
    yield "restarts", f"{len(steps)}, after {some_steps(steps)}" if steps else "none"
    if steps := run.points("train/nonfinite_rank")[0].tolist():
        yield "not finite", f"{len(steps)}, in {some_steps(steps)}"
    if len(ranks := run.finite("train/slowest_rank").astype(int)):
        waits = np.bincount(ranks, run.finite("train/seconds_behind"))
        share = waits.max() / run.finite("train/seconds").sum()
        yield "slowest rank", f"{waits.argmax()}, behind by {share:.0%} of the time"


def side_by_side(columns: list[dict[str, str]]) -> Table:
    labels = dict.fromkeys(label for column in columns for label in column)
    return [[label, *(column.get(label, "-") for column in columns)] for label in labels]


def overview(runs: list[Run]) -> Table:
    table = [["", *(run.name for run in runs)]]
    for section in (progress, quality, cost, incidents):
        table += side_by_side([dict(section(run)) for run in runs])
    return table


def settings(runs: list[Run]) -> Table:
    """Of several runs, only those that differ."""
    rows = side_by_side([run.settings for run in runs])
    rows = [row for row in rows if len(runs) == 1 or len(set(row[1:])) > 1]
    return [["", *(run.name for run in runs)], *rows]


def tensors(run: Run) -> Table:
    """At the last inspection."""
    table = [["", "tensor", *TENSOR_STATISTICS]]
    for number, name in enumerate(run.tensors()):
        last = (run[f"tensors/{name}.{statistic}"][-1] for statistic in TENSOR_STATISTICS)
        table.append([str(number), name, *(f"{value:.4g}" for value in last)])
    return table


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
