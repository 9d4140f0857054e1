"""Writes the page, the pictures and the CSV."""

import base64
import csv
import io
import itertools
import math
import re
import warnings
from html import escape
from pathlib import Path

from project import written_whole
from reporting import summary
from reporting.log import Run
from reporting.plots import figures

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1e21; background: #fff;
       max-width: 1560px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.6em; border-bottom: 1px solid #ddd }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 2px 24px 2px 8px; text-align: left; white-space: pre-wrap }
tr:nth-child(even) { background: #f4f5f7 }
summary { cursor: pointer; margin: .8em 0; font-weight: 600 }
img { width: 500px; max-width: 100% }
"""
# Whatever a name holds, the page runs nothing and fetches nothing.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def html_table(table: summary.Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return f"<table>\n{row(table[0], 'th')}{''.join(row(r, 'td') for r in table[1:])}</table>\n"


def folded(title: str, table: summary.Table) -> str:
    if len(table) == 1:
        return ""
    return f"<details><summary>{escape(title)}</summary>\n{html_table(table)}</details>\n"


def write_page(runs: list[Run], path: Path) -> None:
    title = escape(", ".join(run.name for run in runs))
    with written_whole(path) as page:
        page.write(
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
            '<meta name="viewport" content="width=device-width">\n'
            f"<title>{title}</title><style>{STYLE}</style></head>\n<body><h1>{title}</h1>\n"
        )
        page.write(html_table(summary.overview(runs)))
        what = "Settings" if len(runs) == 1 else "Settings that differ"
        page.write(folded(what, summary.settings(runs)))
        for section, plots in itertools.groupby(figures(runs), lambda plot: plot[0].section):
            page.write(f"<h2>{escape(section)}</h2>\n")
            for panel, figure in plots:
                svg = io.BytesIO()
                with warnings.catch_warnings():  # the browser's fonts draw the text
                    warnings.filterwarnings("ignore", "Glyph")
                    figure.savefig(svg, format="svg")
                source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
                page.write(f'<img alt="{escape(panel.title)}" src="{source}">\n')
        for run in runs:
            step = run["tensors/step"].max(initial=0)
            page.write(folded(f"{run.name} after update {step:.0f}", summary.tensors(run)))
        page.write("</body></html>\n")


def write_pictures(runs: list[Run], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    taken: list[str] = []
    for panel, figure in figures(runs):
        stem = re.sub(r"[^a-z0-9]+", "-", panel.title.lower())[:80].strip("-") or "series"
        taken.append(stem)
        copy = f"_{taken.count(stem)}" if taken.count(stem) > 1 else ""
        figure.savefig(folder / f"{stem}{copy}.png", dpi=150)


def text_cell(text: str) -> str:
    """A spreadsheet must not take it for a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def number_cell(value: float) -> str:
    return repr(value).removesuffix(".0") if math.isfinite(value) else ""


def write_csv(runs: list[Run], path: Path) -> None:
    """A row for each run and update, with a column for each series."""
    groups = ["train", "valid", "restarts", "tensors"]
    columns = list(dict.fromkeys(f"{g}/{n}" for g in groups for run in runs for n in run.names(g)))
    with written_whole(path) as file:
        writer = csv.writer(file)
        writer.writerow(["run", "step", *columns])
        place = {name: i for i, name in enumerate(columns)}
        for run in runs:
            rows = {
                g: {step: i for i, step in enumerate(run[f"{g}/step"].tolist())} for g in groups
            }
            series = {g: [f"{g}/{name}" for name in run.names(g)] for g in groups}
            for step in sorted(set().union(*rows.values())):
                cells = [""] * len(columns)
                for group in (group for group in groups if step in rows[group]):
                    for name in series[group]:
                        cells[place[name]] = number_cell(float(run[name][rows[group][step]]))
                writer.writerow([text_cell(run.name), number_cell(step), *cells])
