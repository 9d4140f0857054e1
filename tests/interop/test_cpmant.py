"""The multitask recipe against a PyTorch statement of CPM-Ant+, and against Transformers."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from harness import MODELS, assert_agree, read_tensors, write_records
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CpmAntConfig, CpmAntForCausalLM

import cpmant
from tasks import ENTRIES, task_losses, task_records, tasks_job

FIELDS = {
    "sum": (3, ["passage", "abstract"]),
    "qa": (4, ["passage", "question_list", "answer_list"]),
}
FIXED = [record for record in task_records(5, seed=3) if record["task"] in FIELDS]


def ids_of(text):
    if isinstance(text, list):
        return [token for item in text for token in [3, *ids_of(item)]][1:]
    return [ENTRIES.index("</_>" if letter == " " else letter) for letter in text]


def loss_of(weights, records):
    """All of them in one row."""
    columns = []
    for span, record in enumerate(records):
        prompt, fields = FIELDS[record["task"]]
        columns += [(53 + 2 * prompt + i, 0, True, span) for i in range(2)]
        for segment, field in enumerate(fields, 1):
            ids = enumerate([6, *ids_of(record[field]), 7])
            columns += [(token, segment, i == 0 or field != fields[-1], span) for i, token in ids]
    tokens, segments, context, spans = map(torch.tensor, zip(*columns, strict=True))
    logits = cpmant.logits_of(weights, cpmant.CONFIG, tokens, segments, context, spans)
    return F.cross_entropy(logits[:-1], tokens.masked_fill(context, -100)[1:])


def fixture_weights():
    stored = load_file(MODELS / "cpmant/model.safetensors")
    return {name: values.double().requires_grad_() for name, values in stored.items()}


def folded(weights):
    """As Transformers has them."""
    return {
        f"cpmant.{name}": (v if v.dim() == 1 or name == cpmant.BIAS else v / v.shape[1] ** 0.5)
        for name, v in weights.items()
    }


def save_native(folder, weights):
    folder.mkdir()
    save_file(
        {name: v.detach().float() for name, v in weights.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(cpmant.CONFIG))
    return folder


@pytest.fixture
def job(tmp_path):
    job = tasks_job(tmp_path)
    job.set({"model.path": save_native(tmp_path / "native", fixture_weights())})
    for name in ("train", "valid"):
        write_records(tmp_path / f"{name}.jsonl", FIXED)
    return job


def test_updates_agree_with_pytorch(job):
    rows = re.search(r"(\d+) training", job.call("prepare").stdout)[1]
    run = job.train(f"schedule.global_batch={rows}", "schedule.lr=0.1", "optimizer.clip=0.3")

    weights = fixture_weights()
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=0.01)
    for step in range(6):
        optimizer.param_groups[0]["lr"] = 0.1 * min(step / 2**1.5, max(step, 1) ** -0.5)
        optimizer.zero_grad()
        loss = loss_of(weights, FIXED)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.3)
        assert run.log()["train/loss"][step] == pytest.approx(loss.item(), rel=1e-5)
        assert run.log()["train/grad_norm"][step] == pytest.approx(norm.item(), rel=1e-4)
        alone = loss_of(weights, [record for record in FIXED if record["task"] == "qa"])
        assert task_losses(run, "train")["qa"][step] == pytest.approx(alone.item(), rel=1e-5)
        optimizer.step()
    expected = {name: values.detach().numpy() for name, values in folded(weights).items()}
    exported = read_tensors(run.export)
    assert_agree({name: exported[name] for name in expected}, expected)


def test_transformers_gives_an_export_the_logits_of_its_source(job):
    export = job.train("schedule.steps=0").export
    model, notes = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(notes.values())
    ids = torch.randint(1, 53, (1, 70))
    # It puts the third prompt in front, and takes all tokens as context.
    tokens = torch.cat([torch.tensor([57, 58]), ids[0]])
    segments, context = 2 * (torch.arange(72) >= 2), torch.ones(72, dtype=torch.bool)
    expected = cpmant.logits_of(
        fixture_weights(), cpmant.CONFIG, tokens, segments, context, context
    )
    torch.testing.assert_close(model(ids).logits[0], expected[2:, :53].float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_model_of_transformers_comes_back_as_it_was(job, is_tied):
    sizes = {"hidden_size": 20, "dim_ff": 28, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = CpmAntConfig(vocab_size=53, dim_head=6, prompt_length=2, init_std=0.2, **sizes)
    model = CpmAntForCausalLM(config)
    if is_tied:
        model.lm_head.weight.data = model.cpmant.input_embedding.weight.data[:53].clone()
    model.save_pretrained(job.folder / "saved")
    run = job.train("model.path=saved", "schedule.steps=0")
    assert ("head" in run.arrays("value")) != is_tied
    assert_agree(read_tensors(run.export), read_tensors(job.folder / "saved"), 1e-6)


def test_the_first_cpm_ant_keeps_its_prompts_apart(job):
    weights = fixture_weights()
    expected = loss_of(weights, FIXED).item()
    table = weights["input_embedding.weight"]
    weights |= {"input_embedding.weight": table[:53], "prompt_embedding.weight": table[53:]}
    folder = save_native(job.folder / "first", weights)
    loss = job.call("eval", f"model.path={folder}").figures()["loss"]
    assert loss == pytest.approx(expected, rel=1e-5)
