"""Both stages of a speculator against PyTorch's autograd, on Transformers' states and text."""

import pytest
import torch
import torch.nn.functional as F
from harness import EXPOSE_GRADIENT, MODELS, assert_agree
from transformers import AutoModelForCausalLM

from test_speculator import HEADS, IDS, LENGTH, one_row_job


def rms(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def loss_of(arrays, states, tokens, scale_input):
    """`states` is [row, position, width], and `tokens` starts with each row's second."""

    def array(pattern, head):
        return next(arrays[n] for i in range(head, -1, -1) if (n := pattern.format(i)) in arrays)

    count, width = states.shape[1], arrays["emb.0.weight"].shape[1]
    of_state = 0.5 ** (0.5 / HEADS)
    of_token = ((1 - of_state**2) * width / 2) ** 0.5
    state, loss = rms(states) / 2**0.5 if scale_input else states, 0
    for head in range(HEADS):
        embedded = F.embedding(tokens[:, head : head + count], array("emb.{}.weight", head))
        mixed = F.linear(state, array("proj.{}.weight", head)) + of_token / of_state * embedded
        state = F.gelu(array("ln.{}.weight", head) * rms(mixed) + array("ln.{}.bias", head))
        logits = F.linear(state, array("head.{}.weight", head))
        targets = tokens[:, head + 1 : head + 1 + count]
        loss += F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return loss


@pytest.mark.parametrize("plain", [False, True], ids=["tied and scaled", "neither"])
@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("family", ["llama", "gpt_bigcode", "mixtral"])
def test_loss_and_gradients(tmp_path, family, stage, plain):
    job = one_row_job(tmp_path, family)
    job.set({"speculator.tie": not plain, "speculator.scale_input": not plain})
    job.set({"speculator.stage1_steps": 2 if stage == 1 else 0, "speculator.temperature": 0})
    run = job.train(*EXPOSE_GRADIENT, "speculator.width=21", "speculator.generate_len=12")

    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    base = AutoModelForCausalLM.from_pretrained(MODELS / family, **options).eval()
    ids, first, end = torch.tensor(IDS[None]), 0, LENGTH
    with torch.no_grad():
        if stage == 2:
            ids, first, end = ids[0, :15].view(3, 5), 4, 4 + 12 - HEADS
            for _ in range(12):
                ids = torch.cat([ids, base(ids).logits[:, -1:].argmax(-1)], 1)
        states = base.base_model(ids[:, :end]).last_hidden_state[:, first:].double()
    values = run.arrays("value", 1).items()
    arrays = {name: torch.tensor(v, dtype=torch.float64, requires_grad=True) for name, v in values}
    loss = loss_of(arrays, states, ids[:, first + 1 :], not plain)
    loss.backward()
    assert run.log()["train/loss"][1] == pytest.approx(loss.item(), rel=1e-5)
    assert_agree(run.arrays("mean"), {name: array.grad.numpy() for name, array in arrays.items()})
