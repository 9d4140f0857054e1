"""Wanda and SparseGPT on a real model, against their statement in PyTorch."""

import numpy as np
import pytest
import torch
from harness import ROOT, Job, write_ids
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import prune_peer
from masks import exported_masks, share_of_equal_groups

MODEL, ROWS, LENGTH = "distilbert/distilgpt2", 16, 256


# In the pruned order, one choice that rounding turns changes the inputs of all later blocks. That
# order is tested on a model too small for such near ties, in tests/app/test_priors.py.
ORDER = "dense"


@pytest.mark.parametrize("prior", prune_peer.METHODS)
def test_a_prior_agrees_with_pytorch(tmp_path, prior):
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
    text = (ROOT / "tests/interop/test_models.py").read_text() * 2
    ids = np.array(AutoTokenizer.from_pretrained(MODEL)(text).input_ids[: ROWS * LENGTH + 1])
    write_ids(tmp_path / "ids.jsonl", ids)
    settings = {"run.recipe": "maskllm", "model.path": MODEL, "schedule.steps": 0}
    settings |= {"data.files": "ids.jsonl", "data.split": 1, "data.seq_len": LENGTH}
    settings |= {"maskllm.prior": prior, "maskllm.calibration_order": ORDER}
    run = Job(tmp_path, settings).train(ranks=2)

    # In fp64, since one choice that rounding turns changes the rest of its row.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float64).eval()
    masks = prune_peer.prune(model, torch.tensor(ids[:-1]).view(ROWS, LENGTH), prior, ORDER)
    expected = {name: mask.numpy() for name, mask in masks.items()}
    assert share_of_equal_groups(exported_masks(run), expected) >= 0.999
