"""scripts/fetch.py against a small Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from project import ROOT

COMMIT = "a" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
EXTRAS = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "README.md"]
MODELS = {
    "lab/base": ["config.json", "tokenizer.json", *SHARDS, *EXTRAS],
    "lab/words": ["tokenizer.json", "model.safetensors"],
    "lab/old": ["config.json", "pytorch_model.bin"],
    "lab/gated": ["config.json", "model.safetensors"],
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        model, action = "/".join(parts[1:3]), parts[3:4]
        if model not in MODELS:
            self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        elif action == ["tree"]:
            files = [{"type": "file", "path": f, "size": len(f), "oid": f} for f in MODELS[model]]
            self.reply(200, json.dumps(files))
        elif action != ["resolve"]:
            files = [{"rfilename": name} for name in MODELS[model]]
            self.reply(200, json.dumps({"id": model, "sha": COMMIT, "siblings": files}))
        elif model == "lab/gated":
            self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        else:
            name = "/".join(parts[5:])
            etag = hashlib.sha1(name.encode()).hexdigest()
            self.reply(200, name, {"ETag": etag, "X-Repo-Commit": COMMIT})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body="", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())


@pytest.fixture
def fetch(tmp_path):
    """Runs the script; returns its result and the cached files of each model."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    environment = {
        "PATH": os.environ["PATH"],
        "HF_HOME": str(tmp_path / "home"),
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def run(*arguments, deck=""):
        (tmp_path / "job.in").write_text(deck, encoding="utf-8")
        command = [sys.executable, ROOT / "scripts/fetch.py", *arguments]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
        )
        cached = {
            folder.parent.parent.name: {file.name for file in folder.iterdir()}
            for folder in tmp_path.glob("home/hub/*/snapshots/*")
        }
        return result, cached

    yield run
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("arguments", [["job.in"], ["lab/base"]])
def test_fetches_only_what_training_needs(fetch, arguments):
    deck = "\ufeff&MODEL Path = 'lab/base' / ! it's this one\r\n&schedule lr = 5d-4 /\r\n"
    result, cached = fetch(*arguments, deck=deck)
    assert result.returncode == 0, result.stderr
    assert cached == {"models--lab--base": {"config.json", "tokenizer.json", *SHARDS}}


def test_overrides_choose_the_tokenizer_and_skip_the_weights(fetch):
    overrides = ["model.path=lab/base", "model.init=random", "model.tokenizer='lab/words'"]
    result, cached = fetch("job.in", *overrides, "run.seed=1", deck="&model path='lab/old' /")
    assert result.returncode == 0, result.stderr
    assert cached == {
        "models--lab--base": {"config.json"},
        "models--lab--words": {"tokenizer.json"},
    }


@pytest.mark.parametrize(
    ("keys", "expected"),
    [("", {}), ("path='', tokenizer='lab/words'", {"models--lab--words": {"tokenizer.json"}})],
)
def test_a_model_from_sizes_needs_at_most_a_tokenizer(fetch, keys, expected):
    result, cached = fetch("job.in", deck=f"&model width=256, heads=4, {keys} /")
    assert (result.returncode, cached) == (0, expected)


def test_a_local_model_needs_no_download(fetch, tmp_path):
    (tmp_path / "lab/base").mkdir(parents=True)
    result, cached = fetch("job.in", deck="&model path='lab/base' /")
    assert (result.returncode, cached) == (0, {})


@pytest.mark.parametrize(
    ("argument", "deck", "message"),
    [
        ("lab/gated", "", "Accept the licence"),
        ("lab/absent", "", "check its spelling"),
        ("lab/old", "", "no safetensors weights"),
        ("inputs/absent.in", "", "No such file"),
        ("job.in", "&run seed=1 /", "set path in &model"),
        ("job.in", "&model path='lab/base'", "llmtrain check job.in"),
        ("job.in", "&model path='/absent/model' /", "does not exist"),
    ],
)
def test_explains_what_it_cannot_fetch(fetch, argument, deck, message):
    result, _ = fetch(argument, deck=deck)
    assert result.returncode == 2, result.stderr
    assert message in result.stderr
