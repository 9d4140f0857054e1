"""`llmtrain generate` against Transformers and the live `tokenizers` library."""

import json

import pytest
import torch
from harness import Job
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from test_tokenizer import published  # noqa: F401


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_text_of_a_real_model(tmp_path, name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = "What is the capital of France?"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    (tmp_path / "prompt.txt").write_text(prompt)
    job = Job(tmp_path, {"run.recipe": "pretrain", "model.path": name})
    run = job.call("generate", "generate.prompt_file=prompt.txt", "generate.tokens=16")

    inputs = tokenizer(prompt, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    made = ids[0, inputs.input_ids.shape[1] :].tolist()
    has_ended = made[-1] == tokenizer.eos_token_id
    assert run.stdout == tokenizer.backend_tokenizer.decode(made[: len(made) - has_ended], False)
    assert ("stopped=end_token" in run.stderr) == has_ended


def save_reciter(folder, vocabulary, ids):
    """A GPT-2 that gives ids[i] after position i, whatever it reads: a point on a circle each."""
    sizes = {"n_positions": len(ids), "n_embd": 4, "n_layer": 1, "n_head": 1}
    no_ends = {"bos_token_id": None, "eos_token_id": None}
    config = GPT2Config(vocab_size=vocabulary, tie_word_embeddings=False, **sizes, **no_ends)
    GPT2LMHeadModel(config).save_pretrained(folder)
    file = folder / "model.safetensors"
    tensors = {name: torch.zeros_like(values) for name, values in load_file(file).items()}
    distinct, which = torch.tensor(ids).unique(return_inverse=True)
    angles = torch.arange(len(distinct)) * 2 * torch.pi / len(distinct)
    points = torch.stack([angles.cos(), angles.sin(), -angles.cos(), -angles.sin()], dim=1)
    tensors["lm_head.weight"][distinct] = points
    tensors["transformer.wpe.weight"] = points[which]
    tensors["transformer.ln_f.weight"] += 1
    save_file(tensors, file)


def test_published_decoders(tmp_path, published):  # noqa: F811
    tokenizer = Tokenizer.from_str(published)
    size = tokenizer.get_vocab_size()
    draws = torch.Generator().manual_seed(0)
    ids = tokenizer.encode(" naïve 水车 🙂\n\n    x", add_special_tokens=False).ids
    ids += [token["id"] for token in json.loads(published)["added_tokens"]]
    for limit in (300, size):  # single bytes come first
        ids += torch.randint(limit, (300,), generator=draws).tolist()
    prompt = tokenizer.encode("a").ids
    save_reciter(tmp_path / "model", size, prompt[1:] + ids)
    (tmp_path / "model/tokenizer.json").write_text(published, "utf-8")
    job = Job(tmp_path, {"run.recipe": "pretrain", "model.path": "model"})
    run = job.call("generate", "generate.prompt=a", f"generate.tokens={len(ids)}")
    whole, start = (tokenizer.decode(part, False) for part in (prompt + ids, prompt))
    assert start + run.stdout == whole
