"""`llmtrain prepare` against the live `tokenizers` library."""

import json
import random
import runpy
from pathlib import Path

import pytest
from harness import PUBLIC_DATA, ROOT, Job, read_documents, write_records
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

FIXTURES = runpy.run_path(str(ROOT / "tests/fixtures/tokenizers/make_fixtures.py"))
VARIANTS = FIXTURES["variants"]()
END = 7
CONFIG = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    "vocab_size": 65536,
    "n_positions": 16,
    "n_embd": 16,
    "n_layer": 1,
    "n_head": 1,
    "eos_token_id": END,
}


def dataset_of(folder, source, tokenizer="tokenizer.json"):
    """The file that the binary makes of a source."""
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(CONFIG))
    settings = {"run.recipe": "pretrain", "model.path": "model/config.json", "model.init": "random"}
    data = {"data.files": source, "data.seq_len": 1, "data.split": 1}
    Job(folder, settings | data | {"model.tokenizer": tokenizer}).call("prepare")
    (dataset,) = folder.glob("datasets/*.h5")
    return dataset


def reference(folder, tokenizer_json):
    # Alone in its folder, the tokenizer names no end token, so the model's is used.
    (folder / "tokenizer.json").write_text(tokenizer_json, "utf-8")
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    return tokenizer


def check_documents(folder, tokenizer, texts):
    # The frame keeps a text from being blank, or from bringing its own start or end token.
    texts = [f"{' ' * (i % 2)}x{text}x" for i, text in enumerate(texts)]
    write_records(folder / "x.jsonl", ({"text": text} for text in texts))
    for text, ids in zip(texts, read_documents(dataset_of(folder, "x.jsonl")), strict=True):
        assert ids == [*tokenizer.encode(text).ids, END], ascii(text)


def random_texts(count):
    rng = random.Random(0)
    return [FIXTURES["random_text"](rng, rng.randrange(40)) for _ in range(count)]


@pytest.fixture(
    params=[
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "gpt-neox",
        "phi-3-llama-spm",
    ]
)
def published(request):
    if "/" in request.param:
        return Path(hf_hub_download(request.param, "tokenizer.json")).read_text("utf-8")
    path = PUBLIC_DATA / "tokenizer" / request.param
    if not path.is_dir():
        pytest.skip("no public test data")
    return (path / "tokenizer.json").read_text("utf-8")


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(tmp_path, name):
    tokenizer = reference(tmp_path, FIXTURES["variant_json"](VARIANTS[name]))
    check_documents(tmp_path, tokenizer, random_texts(500))


def test_published(tmp_path, published):
    check_documents(tmp_path, reference(tmp_path, published), random_texts(2000))


def test_text_file_in_pieces(tmp_path, published):
    tokenizer = reference(tmp_path, published)
    text = "x" + FIXTURES["random_text"](random.Random(1), 400_000).replace("\r", "") + "x"
    text = text.replace("\0", "")
    (tmp_path / "x.txt").write_bytes(text.encode())
    assert read_documents(dataset_of(tmp_path, "x.txt")) == [[*tokenizer.encode(text).ids, END]]


@pytest.mark.parametrize("name", ["neox", "smollm2", "lowercase"])
def test_every_character(tmp_path, name):
    tokenizer = reference(tmp_path, FIXTURES["variant_json"](VARIANTS[name]))
    codes = [code for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    blocks = (map(chr, codes[i : i + 64]) for i in range(0, len(codes), 64))
    check_documents(tmp_path, tokenizer, ["".join(f"e {c}\u0323" for c in b) for b in blocks])
