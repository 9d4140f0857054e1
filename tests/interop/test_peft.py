"""LoRA against PEFT: losses, gradients, and adapters that pass in both directions."""

import numpy as np
import pytest
import torch
from harness import (
    EXPOSE_GRADIENT,
    FAMILIES,
    MODELS,
    assert_agree,
    describe_model,
    random_ids,
    read_tensors,
    tiny_job,
    write_ids,
)
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 40
IDS = random_ids(LENGTH + 1, seed=3)
# So large an eps, with no moments, makes a step the gradient times lr / eps = 1.
PLAIN_DESCENT = (*EXPOSE_GRADIENT, "optimizer.eps=1e9", "schedule.lr=1e9", "schedule.steps=1")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def one_row_job(folder, base, ids=IDS):
    job = tiny_job(folder, "lora")
    write_ids(folder / "train.jsonl", ids)
    job.set({"model.path": base, "data.valid_files": "train.jsonl", "data.seq_len": LENGTH})
    job.set({"schedule.global_batch": 1, "schedule.steps": 3, "schedule.lr": 0.02})
    return job


def load(path):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(path, **options).eval()


def logits_of(model, ids=IDS):
    return model(input_ids=torch.tensor(ids[None, :-1])).logits[0]


def loss_of(model, ids=IDS):
    return torch.nn.functional.cross_entropy(logits_of(model, ids), torch.tensor(ids[1:]))


def trained_tensors(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def load_adapter(base, folder):
    return PeftModel.from_pretrained(load(base), folder, is_trainable=True).eval()


CASES = [
    *((family, "lora.rslora=T") for family in FAMILIES),
    ("gpt2", "lora.targets=wte,lm_head,attn.c_proj lora.bias=all"),
    ("gpt2", "lora.tokens=7,3,20"),
    ("gpt2", "lora.full=wte,ln_2"),
    ("gpt_neox", "lora.targets=embed_in,lm_head,query_key_value lora.bias=lora_only"),
    ("gpt_neox", "lora.tokens=7,3,20"),
    ("qwen2", "lora.targets=q_proj,v_proj lora.bias=lora_only lora.full=norm,down_proj"),
    ("mixtral", "lora.targets=o_proj,w2 lora.full=gate"),
]


@pytest.mark.parametrize(("family", "keys"), CASES)
def test_peft_loads_the_export_and_has_our_loss_and_gradients(tmp_path, family, keys):
    job = one_row_job(tmp_path, MODELS / family)
    run = job.train(*keys.split())
    model = load_adapter(MODELS / family, run.export)
    loss = loss_of(model)
    assert loss.item() == pytest.approx(run.log()["valid/loss"][-1], rel=1e-5)
    loss.backward()

    stepped = job.train(f"lora.adapter={run.export}", *PLAIN_DESCENT, into="stepped")
    after = trained_tensors(load_adapter(MODELS / family, stepped.export))
    before = trained_tensors(model)
    # Stacked experts have blocks of zeros in B, which PEFT would go on to train.
    ours = {name: (before[name] - after[name]).detach().numpy() for name in before}
    theirs = {
        name: (p.grad * (p != 0) if "experts" in name else p.grad) for name, p in before.items()
    }
    for name, gradient in theirs.items():
        np.testing.assert_allclose(ours[name], gradient, rtol=1e-3, atol=2e-6, err_msg=name)
    assert all(gradient.any() for gradient in theirs.values())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"target_modules": r".*\.1\..*_proj", "use_rslora": True, "lora_dropout": 0.1}),
        ("gpt2", {"target_modules": ["wte", "c_proj"], "bias": "all", "fan_in_fan_out": True}),
        ("gpt_bigcode", {"target_modules": "all-linear", "trainable_token_indices": [9, 4]}),
        ("gpt_neox", {"bias": "lora_only", "trainable_token_indices": [9, 4]}),
        ("qwen3", {"layers_to_transform": [1], "modules_to_save": ["norm"]}),
        ("mixtral", {"target_modules": ["q_proj", "o_proj"], "init_lora_weights": "gaussian"}),
    ],
)
def test_a_run_continues_from_pefts_adapter(tmp_path, family, settings):
    torch.manual_seed(0)
    model = get_peft_model(load(MODELS / family), LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    with torch.no_grad():
        for parameter in trained_tensors(model).values():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    job = one_row_job(tmp_path, MODELS / family)
    job.set({"lora.rank": None, "lora.adapter": "adapter", "lora.dropout": 0})
    log = job.train(ranks=2).log()
    assert log["train/loss"][0] == pytest.approx(loss_of(model).item(), rel=1e-5)
    assert log["valid/loss"][-1] < log["train/loss"][0]


@pytest.mark.parametrize("is_tied", [True, False])
def test_new_tokens_reach_peft_and_the_merged_model_alike(tmp_path, is_tied):
    sizes = {"tokenizer": "byte-level", "tie_word_embeddings": is_tied, "vocab_size": 420}
    job = one_row_job(tmp_path, describe_model(tmp_path / "described", **sizes))
    base = job.train("model.init=random", "schedule.steps=0", into="base").model
    first = len(AutoTokenizer.from_pretrained(base))
    ids = np.where(IDS % 3 == 0, first + IDS % 2, IDS)
    job = one_row_job(tmp_path, base, ids)
    job.set({"model.new_tokens": ["<call>", "</call>"]})
    run = job.train()

    tokenizer = AutoTokenizer.from_pretrained(run.export)
    assert tokenizer.encode("</call><call>", add_special_tokens=False) == [first + 1, first]
    model = load(base)
    model.resize_token_embeddings(len(tokenizer))
    model = PeftModel.from_pretrained(model, run.export)
    assert loss_of(model, ids).item() == pytest.approx(run.log()["valid/loss"][-1], rel=1e-5)
    torch.testing.assert_close(logits_of(load(run.model), ids), logits_of(model, ids))

    model.save_pretrained(tmp_path / "saved", save_embedding_layers=True)
    again = job.train("lora.adapter=saved", "schedule.steps=0", into="again")
    assert_agree(read_tensors(again.export), read_tensors(run.export), 1e-6)
