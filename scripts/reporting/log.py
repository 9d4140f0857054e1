"""Reads what a run has left in its folder."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path

import f90nml
import h5py
import numpy as np
from numpy.typing import NDArray

from project import InputError

Values = NDArray[np.float64]

NEWEST_FORMAT = 1
PHASE_SECONDS = "seconds_in_"
PHASE_MEMORY = "memory_gib_"
PHASE_ORDER = ["data", "weights", "generation", "forward", "head", "backward", "optimizer"]
TENSOR_STATISTICS = ["min", "max", "mean", "std", "grad_mean", "grad_std", "grad_norm"]


def printable(text: str) -> str:
    """Without what would steer a terminal, or spoil XML."""
    return "".join(c if c.isprintable() else "\ufffd" for c in text)


@dataclass
class Run:
    name: str
    folder: Path
    series: dict[str, Values]  # by "group/name"
    layout: dict[str, int]
    settings: dict[str, str]  # by "group.key"; empty without a deck.in

    def __getitem__(self, name: str) -> Values:
        return self.series.get(name, np.empty(0))

    def points(self, name: str) -> tuple[Values, Values]:
        """The steps at which a series is finite, and its values there."""
        values = self[name]
        steps = self[name.split("/")[0] + "/step"][: len(values)]
        return steps[np.isfinite(values)], values[np.isfinite(values)]

    def finite(self, name: str) -> Values:
        return self.points(name)[1]

    def names(self, group: str) -> list[str]:
        """Of a group's series, without the group or its step."""
        split = (name.split("/", 1) for name in self.series)
        return [name for of, name in split if of == group and name != "step"]

    def phases(self) -> list[str]:
        return [phase for phase in PHASE_ORDER if f"train/{PHASE_SECONDS}{phase}" in self.series]

    def tensors(self) -> list[str]:
        names = {name.rpartition(".")[0] for name in self.names("tensors")}
        return sorted(names, key=natural_order)


def natural_order(name: str) -> list[str]:
    """A key that puts head_2 before head_10."""
    parts = name.replace("/", "_").replace(".", "_").split("_")
    return [part.zfill(20) if part.isdigit() else part for part in parts]


def read_settings(deck: Path) -> dict[str, str]:
    def spell(value: object) -> str:
        return ", ".join(map(spell, value)) if isinstance(value, list) else printable(str(value))

    # The log is worth reporting without them, and f90nml has no exception type of its own.
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
        groups = f90nml.reads(deck.read_text(encoding="utf-8", errors="replace"))
        return {f"{g}.{key}": spell(value) for g in groups for key, value in groups[g].items()}
    return {}


def read_series(file: h5py.File, path: Path) -> dict[str, Values]:
    kind = file.attrs.get("format")
    if (kind.decode() if isinstance(kind, bytes) else kind) != "llmtrain log":
        raise InputError(f"{path}: is not a log of llmtrain; name a run's folder")
    if (version := file.attrs["format_version"]) > NEWEST_FORMAT:
        raise InputError(f"{path}: has format_version {version}; use a newer llmtrain")
    series = {}

    def take(name: str | bytes, item: object) -> None:
        text = name.decode(errors="replace") if isinstance(name, bytes) else name
        if isinstance(item, h5py.Dataset) and "/" in text:
            series[printable(text)] = item[()].astype(np.float64)

    file.visititems(take)
    for name, values in series.items():
        steps = series.get(name.split("/")[0] + "/step")
        if steps is None or values.shape != steps.shape:
            raise InputError(f"{path}: /{name} is not as long as its group's step")
    return series


def read_run(path: Path) -> Run:
    log = path / "log.h5" if path.is_dir() else path
    if not log.is_file():
        raise InputError(f"{log}: does not exist; name the folder of a run that has started")
    try:
        # The job replaces the file whole, and many cluster file systems have no locks.
        with h5py.File(log, "r", locking=False) as file:
            series = read_series(file, log)
            sizes = ["ranks", "tensor", "pipeline", "context", "expert"]
            layout = {name: int(file.attrs[name]) for name in sizes}
    except (OSError, KeyError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{log}: cannot be read ({error}); the run's next launch writes it again"
        ) from error
    name = printable(log.resolve().parent.name if log.name == "log.h5" else log.stem)
    return Run(name, log.parent, series, layout, read_settings(log.parent / "deck.in"))


def read_runs(paths: list[Path]) -> list[Run]:
    """Each is named by its folder, or by its whole path where that is not enough."""
    runs = [read_run(path) for path in paths]
    if len({run.name for run in runs}) < len(runs):
        for run, path in zip(runs, paths, strict=True):
            run.name = printable(str(path))
    return runs
