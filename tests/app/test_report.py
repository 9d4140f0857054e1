"""scripts/report.py."""

import base64
import csv
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from harness import ROOT, STOPPED, tiny_job

import report as script

AWKWARD = '=cmd|"<script>$x^$ & \x1b[2J 天'
SHOWN = AWKWARD.replace("\x1b", "\ufffd")


class Page(HTMLParser):
    """Its tags, its text, and the text of each plot by title."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.plots = set(), [], {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            kind, _, content = dict(attributes)["src"].partition(",")
            assert kind == "data:image/svg+xml;base64"
            svg = ElementTree.fromstring(base64.b64decode(content))
            self.plots[dict(attributes)["alt"]] = [e.text for e in svg.findall(".//{*}text")]

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture
def report(monkeypatch, capsys, tmp_path):
    """Runs it in this process, which imports Matplotlib once."""

    def run(*words, status=0):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["report.py", *map(str, words)])
        assert script.main() == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    job = tiny_job(tmp_path_factory.mktemp("report"), "maskllm")
    job.set({"validation.every": 3, "log.tensors_every": 2})
    job.train("run.stop_at=2", status=STOPPED)
    return job.train()


def write_log(folder, series, version=1):
    folder.mkdir(parents=True)
    with h5py.File(folder / "log.h5", "w") as file:
        file.attrs.update(dict.fromkeys(["ranks", "tensor", "pipeline", "context", "expert"], 1))
        file.attrs.update({"format": "llmtrain log", "format_version": version})
        for name, values in series.items():
            file[name] = np.array(values, float)
    return folder


def rows_of(summary):
    return {cells[0]: cells[1:] for cells in map(re.compile("  +").split, summary.splitlines())}


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_run_gets_a_summary_and_a_page_in_its_folder(run):
    command = [sys.executable, ROOT / "scripts/report.py", run.path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    rows, log = rows_of(result.stdout), run.log()
    assert not result.stderr
    assert rows["recipe"] + rows["updates"] + rows["tokens"] == ["maskllm", "6 of 6", "384"]
    assert rows["validation perplexity"] == [f"{log['valid/perplexity'][-1]:.4f}"]
    assert rows["restarts"] == ["1, after 2"]
    page = Page(run.path / "report.html")
    usual = {"Loss", "Perplexity", "Learning rate", "Tokens per second", "Seconds by phase"}
    own = {"GiB of a rank, by phase", "Mask change", "Temperature", "Gradient norms"}
    assert usual | own < set(page.plots)
    assert {"training", "validation", "restart"} < set(page.plots["Loss"])
    assert "blocks.1.mlp_out.weight.gates" in page.text


def test_the_csv_holds_the_log_exactly(run, report, tmp_path):
    report(run.path / "log.h5", "--csv", "all.csv")
    rows = read_csv(tmp_path / "all.csv")
    assert [row["step"] for row in rows] == list("123456")
    for name, values in run.log().items():
        if not name.endswith("/step"):
            steps = run.log()[name.split("/")[0] + "/step"]
            found = {int(row["step"]): float(row[name]) for row in rows if row[name]}
            assert found == dict(zip(steps, values, strict=True))


def test_runs_stand_side_by_side_even_with_one_name(report, tmp_path):
    for place, rate, losses in [("a", 1, [3, 2]), ("b", 2, [5, 4, np.nan])]:
        steps = 1 + np.arange(len(losses))
        folder = write_log(tmp_path / place / "run", {"train/step": steps, "train/loss": losses})
        (folder / "deck.in").write_text(f"&schedule lr = {rate}, steps = 9 /")
    rows = rows_of(report("a/run", "b/run"))
    assert rows["updates"] == ["2 of 9", "3 of 9"]
    assert rows["training loss, last 10"] == ["2.5000", "4.5000"]
    page = Page(tmp_path / "report.html")
    assert {"a/run", "b/run"} < set(page.plots["Loss"])
    assert "schedule.lr" in page.text and "schedule.steps" not in page.text


def test_a_family_of_series_shares_a_plot(report, tmp_path):
    names = ["head_1_loss", "head_2_loss", "head_10_loss", "task_loss_qa", "task_loss_lm", "novel"]
    series = {f"train/{name}": [1, 2] for name in ["step", *names]}
    write_log(tmp_path / "run", series | {"valid/step": [2], "valid/task_loss_sum_2": [3]})
    report("run", "--html", "page.html", "--png", "plots")
    plots = Page(tmp_path / "page.html").plots
    assert set(plots) == {"Head loss", "Task loss", "Novel"}
    assert plots["Head loss"][-3:] == ["1", "2", "10"]
    assert plots["Task loss"][-4:] == ["lm", "qa", "sum_2", "validation"]
    pictures = {path.name: path.read_bytes()[1:4] for path in (tmp_path / "plots").iterdir()}
    assert pictures == dict.fromkeys(["head-loss.png", "task-loss.png", "novel.png"], b"PNG")


def test_user_text_stays_text(report, tmp_path):
    names = ["step", "loss", f"task_loss_{AWKWARD}", "task_loss__x/y"]
    series = {f"train/{name}": [1, 2] for name in names}
    folder = write_log(tmp_path / AWKWARD, series)
    (folder / "deck.in").write_text("&model path = '</td><script>' /")
    shutil.copytree(folder, tmp_path / "plain")
    printed = report(AWKWARD, "plain", "--html", "page.html", "--csv", "all.csv")
    assert SHOWN in printed and "\x1b" not in printed
    page = Page(tmp_path / "page.html")
    assert "script" not in page.tags
    assert {SHOWN, "</td><script>"} < set(page.text)
    assert SHOWN in page.plots["Loss"]
    assert {SHOWN, "_x/y"} < set(page.plots["Task loss: plain"])
    rows = read_csv(tmp_path / "all.csv")
    assert rows[0]["run"] == "'" + SHOWN
    assert rows[0][f"train/task_loss_{SHOWN}"] == "1"


def test_a_long_run_makes_a_small_page(report, tmp_path):
    steps = 1 + np.arange(300_000)
    losses = np.random.default_rng(0).random(len(steps))
    write_log(tmp_path / "run", {"train/step": steps, "train/loss": losses})
    report("run")
    assert (tmp_path / "run/report.html").stat().st_size < 300_000


def test_a_live_run_is_reported_and_not_disturbed(job, report):
    with job.start("schedule.steps=100000", "validation.every=0") as process:
        process.wait_for_output("step 2 ")
        assert "of 100000" in report(process.run_folder)
        (process.run_folder / "stop").touch()
        process.finish(STOPPED)


@pytest.mark.parametrize("option", ["--csv", "--html"])
def test_a_pipe_or_device_is_not_replaced(run, report, tmp_path, option):
    os.mkfifo(tmp_path / "pipe")
    assert "pipe is not a regular file" in report(run.path, option, "pipe", status=1)
    assert (tmp_path / "pipe").is_fifo()


def test_what_is_no_log_is_refused(run, report, tmp_path):
    assert "does not exist" in report(".", status=2)
    assert "is not a log" in report(run.checkpoint(), status=2)
    assert "format_version 2" in report(write_log(tmp_path / "new", {}, version=2), status=2)
    uneven = write_log(tmp_path / "uneven", {"train/step": [1], "train/loss": [1, 2]})
    assert "/train/loss is not as long" in report(uneven, status=2)
    (tmp_path / "log.h5").write_bytes((run.path / "log.h5").read_bytes()[:3000])
    assert "cannot be read" in report(".", status=2)
    assert "cannot write the report" in report(run.path, "--csv", "log.h5/all.csv", status=1)
