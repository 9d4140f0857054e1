"""Draws the panels."""

from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from reporting.log import PHASE_SECONDS, Run, Values
from reporting.panels import SPEED, TENSORS, Panel, plan

MOST_POINTS = 250
MOST_LEGEND_ENTRIES = 16
LONGEST_LABEL = 40
GREY = "0.35"

matplotlib.rcParams["text.parse_math"] = False  # a name's dollar signs are text
matplotlib.rcParams["svg.fonttype"] = "none"  # a browser has fonts for every script
matplotlib.rcParams["font.size"] = 9

Legend = dict[str, Line2D]


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def in_buckets(values: Values, reduce: np.ufunc = np.add) -> Values:
    """At most MOST_POINTS means, or minima or maxima."""
    starts = np.arange(0, len(values), -(-len(values) // MOST_POINTS))
    reduced: Values = reduce.reduceat(values, starts)
    return reduced / np.diff(starts, append=len(values)) if reduce is np.add else reduced


def points(run: Run, name: str) -> tuple[Values, Values]:
    if name != "train/perplexity":
        return run.points(name)
    steps, losses = run.points("train/loss")
    # A speculator's loss is the sum of its heads'.
    heads = sum(name.startswith("head_") and name.endswith("_loss") for name in run.names("train"))
    return steps, np.exp(np.minimum(losses / max(heads, 1), 100))


def draw_series(axes: Axes, run: Run, name: str, colour: str, legend: Legend) -> bool:
    """Training as a line, with a band for what a long run's buckets hide; validation as dots."""
    steps, values = points(run, f"train/{name}")
    if name == "slowest_rank" and len(steps):
        every = -(-len(steps) // (5 * MOST_POINTS))
        axes.plot(steps[::every], values[::every], ".", color=colour, markersize=2)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    elif len(steps):
        at = in_buckets(steps)
        axes.plot(at, in_buckets(values), color=colour, lw=1.2, marker="." if len(at) < 3 else "")
        if len(at) < len(steps):
            low, high = in_buckets(values, np.minimum), in_buckets(values, np.maximum)
            axes.fill_between(at, low, high, color=colour, alpha=0.18, lw=0)
    held_out = run.points(f"valid/{name}")
    if len(held_out[0]):
        dots: dict[str, Any] = {"ls": "", "marker": "o", "ms": 4, "mec": "black", "mew": 0.7}
        axes.plot(*map(in_buckets, held_out), color=colour, zorder=3, **dots)
        legend["validation"] = Line2D([], [], color="0.7", **dots)
    return len(steps) + len(held_out[0]) > 0


def draw_phases(axes: Axes, run: Run) -> list[tuple[str, str]]:
    total = np.nan_to_num(run["train/seconds"])
    if not run.phases():
        return []
    seconds = [np.nan_to_num(run[f"train/{PHASE_SECONDS}{phase}"]) for phase in run.phases()]
    seconds.append(np.maximum(total - np.sum(seconds, axis=0), 0))
    colours = [*(f"C{i}" for i in range(len(run.phases()))), "0.8"]
    layers = [in_buckets(values) for values in seconds]
    axes.stackplot(in_buckets(run["train/step"]), *layers, colors=colours, lw=0)
    return list(zip([*run.phases(), "other"], colours, strict=True))


def draw_tensors(axes: Axes, panel: Panel) -> bool:
    """A dot for each tensor at each of some inspections, the latest darkest."""
    (run,) = panel.runs
    steps = run["tensors/step"]
    if not panel.members:
        return False
    values = np.array([run[f"tensors/{name}{panel.end}"] for name in panel.members])
    shown = np.unique(np.linspace(0, len(steps) - 1, 4).round().astype(int))
    for shade, row in zip(np.linspace(1, 0.4, len(shown))[::-1], shown, strict=True):
        colour = matplotlib.colormaps["Blues"](shade if len(shown) > 1 else 1.0)
        axes.plot(values[:, row], ".", color=colour, label=f"update {steps[row]:.0f}")
    axes.set_xlabel("tensor, as numbered in the table")
    axes.figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return True


def mark_incidents(axes: Axes, run: Run, colour: str, legend: Legend) -> None:
    edge = axes.get_xaxis_transform()
    if len(steps := run["restarts/step"]):
        axes.vlines(steps + 0.5, 0, 1, transform=edge, color=colour, ls=":", lw=0.9)
        legend["restart"] = Line2D([], [], color=GREY, ls=":")
    if len(steps := run.points("train/nonfinite_rank")[0]):
        axes.plot(steps, np.full(len(steps), 0.03), "x", transform=edge, color="red")
        legend["not finite"] = Line2D([], [], ls="", marker="x", color="red")


def draw_over_updates(axes: Axes, panel: Panel, runs: list[Run]) -> bool:
    marks: Legend = {}
    named = []
    if panel.start == PHASE_SECONDS:
        named = draw_phases(axes, panel.runs[0])
    else:
        for i, member in enumerate(panel.members):
            if draw_series(axes, panel.runs[0], panel.start + member + panel.end, f"C{i}", marks):
                named.append((member, f"C{i}"))
    for i, run in enumerate(panel.runs):
        if not panel.members and draw_series(axes, run, panel.start, f"C{i}", marks):
            named.append((run.name, f"C{i}"))
    if not named:
        return False
    for i, run in enumerate(panel.runs):
        mark_incidents(axes, run, f"C{i}" if len(panel.runs) > 1 else GREY, marks)
    if not panel.members and len(runs) == 1:
        named = [("training", "C0")] if "validation" in marks and len(axes.lines) > 1 else []
    entries = [(name, Line2D([], [], color=colour, lw=2.5)) for name, colour in named]
    entries = entries[:MOST_LEGEND_ENTRIES] + list(marks.items())
    if entries:
        labels = [shortened(name, LONGEST_LABEL) for name, _ in entries]
        columns = max(1, 64 // (max(map(len, labels)) + 7))
        handles = [handle for _, handle in entries]
        axes.figure.legend(
            handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=8
        )
    axes.set_xlabel("update")
    return True


def choose_scale(axes: Axes, panel: Panel) -> None:
    drawn = [np.asarray(line.get_ydata(), float) for line in axes.lines]
    values = np.concatenate([np.empty(0), *drawn])
    values = values[values > 0]
    may_span = panel.start in ("perplexity", "grad_norm", "loss_scale") or panel.section == TENSORS
    if may_span and len(values) and values.max() > 30 * values.min():
        axes.set_yscale("log")
        if values.max() < 2000 * values.min():
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=12))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(FuncFormatter(lambda *_: ""))
    elif panel.section == SPEED and panel.start != "slowest_rank":
        axes.set_ylim(0, 1.05 * axes.dataLim.y1 if axes.dataLim.y1 > 0 else 1)


def figures(runs: list[Run]) -> Iterator[tuple[Panel, Figure]]:
    """Those that have something to show."""
    for panel in plan(runs):
        figure = Figure(figsize=(5.2, 3.3), layout="constrained")
        axes = figure.subplots()
        if panel.section == TENSORS:
            has_content = draw_tensors(axes, panel)
        else:
            has_content = draw_over_updates(axes, panel, runs)
        if not has_content:
            continue
        choose_scale(axes, panel)
        axes.set_title(
            shortened(panel.title, 56), loc="left", fontweight="bold", fontsize=10, pad=12
        )
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, lw=0.6)
        yield panel, figure
