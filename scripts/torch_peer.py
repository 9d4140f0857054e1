#!/usr/bin/env python3
"""The PyTorch baseline for every llmtrain recipe, written the way its users write it today.

    torch_peer.py maskllm inputs/shapes/smollm2-135m.json --micro 1 --accum 4 [--compile]

Weights are random at the real shape. The last line is JSON: median tokens/s and peak memory.
A speed claim is a ratio against the faster of eager and --compile, on the same cores, in one run.
"""

import argparse
import itertools
import json
import math
import random
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

# One micro-batch: returns its loss and the number of tokens that count towards throughput.
MicroBatch = Callable[[], tuple[Tensor, int]]
Recipe = tuple[nn.Module, MicroBatch]

PATTERNS = [[float(i in keep) for i in range(4)] for keep in itertools.combinations(range(4), 2)]


def load_model(args: argparse.Namespace, frozen: bool = False) -> nn.Module:
    fields = json.loads(args.config.read_text())
    fields.update({key: 0.0 for key in fields if key.endswith("pdrop")}, use_cache=False)
    with torch.device(args.device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))
    if frozen:
        model.requires_grad_(False).to(torch.bfloat16 if args.bf16 else torch.float32)
    return model


def compiled(args: argparse.Namespace, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function) if args.compile else function


def random_tokens(args: argparse.Namespace, vocab: int, *shape: int) -> Tensor:
    return torch.randint(vocab, shape, device=args.device)


def next_token_loss(args: argparse.Namespace, model: nn.Module) -> MicroBatch:
    forward = compiled(args, lambda x: model(input_ids=x, labels=x).loss)

    def micro_batch() -> tuple[Tensor, int]:
        x = random_tokens(args, model.config.vocab_size, args.micro, args.seq)
        return forward(x), x.numel()

    return micro_batch


def pretrain(args: argparse.Namespace) -> Recipe:
    model = load_model(args)
    return model, next_token_loss(args, model)


class MaskedLinear(nn.Module):
    """A frozen matrix under a 2:4 Gumbel-softmax mask, redrawn at every call as MaskLLM does."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        weight = layer.weight.data
        self.weight = (weight.T if isinstance(layer, Conv1D) else weight).contiguous()
        self.bias = layer.bias
        self.patterns = torch.tensor(PATTERNS, device=weight.device)
        self.gates = nn.Parameter(0.01 * torch.randn(weight.numel() // 4, 6, device=weight.device))
        self.scale, self.temperature = 100.0, 4.0

    def forward(self, x: Tensor) -> Tensor:
        choice = F.gumbel_softmax(self.gates * self.scale, tau=self.temperature)
        weight = self.weight * (choice @ self.patterns).view_as(self.weight)
        self.kept_norm = weight.float().square().sum()
        return F.linear(x, weight, self.bias)


def mask_blocks(model: nn.Module) -> list[MaskedLinear]:
    for parent in list(model.base_model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, (nn.Linear, Conv1D)):
                setattr(parent, name, MaskedLinear(child))
    return [layer for layer in model.modules() if isinstance(layer, MaskedLinear)]


def maskllm(args: argparse.Namespace) -> Recipe:
    model = load_model(args, frozen=True)
    layers = mask_blocks(model)
    forward = compiled(
        args,
        lambda x: model(input_ids=x, labels=x).loss - 1e-5 * sum(m.kept_norm for m in layers),
    )

    def micro_batch() -> tuple[Tensor, int]:
        x = random_tokens(args, model.config.vocab_size, args.micro, args.seq)
        return forward(x), x.numel()

    return model, micro_batch


def lora(args: argparse.Namespace) -> Recipe:
    """Rank 16 on every projection; rows padded to the longest; the second half is supervised."""
    from peft import LoraConfig, get_peft_model

    base = load_model(args, frozen=True)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    if args.full_rows:
        return model, next_token_loss(args, model)
    forward = compiled(args, lambda x, y: model(input_ids=x, labels=y).loss)

    def micro_batch() -> tuple[Tensor, int]:
        lengths = [
            min(args.seq, 16 + int(random.lognormvariate(math.log(args.seq / 4), 0.7)))
            for _ in range(args.micro)
        ]
        x = random_tokens(args, base.config.vocab_size, args.micro, max(lengths))
        y = torch.full_like(x, -100)
        for row, n in enumerate(lengths):
            y[row, n // 2 : n] = x[row, n // 2 : n]
        return forward(x, y), sum(lengths)

    return model, micro_batch


class Speculator(nn.Module):
    """Three tied heads, as wide as the base."""

    heads = 3

    def __init__(self, width: int, vocab: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab, width)
        self.projections = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(2))
        self.head = nn.Linear(width, vocab, bias=False)
        self.gain, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        decay = 0.5 ** (0.5 / self.heads)
        self.token_weight = math.sqrt((1 - decay**2) * width / 2) / decay

    def forward(self, state: Tensor, tokens: Tensor) -> Tensor:
        n, losses = state.size(1), []
        state = F.rms_norm(state, state.shape[-1:], eps=1e-6) / math.sqrt(2)
        for i in range(self.heads):
            mixed = self.projections[min(i, 1)](state)
            mixed = mixed + self.token_weight * self.embedding(tokens[:, i : i + n])
            state = F.gelu(F.rms_norm(mixed, mixed.shape[-1:], eps=1e-6) * self.gain + self.shift)
            targets = tokens[:, i + 1 : i + 1 + n]
            losses.append(F.cross_entropy(self.head(state).flatten(0, 1), targets.flatten()))
        return torch.stack(losses).sum()


def speculator(args: argparse.Namespace, stage: int) -> Recipe:
    base = load_model(args, frozen=True).eval()
    vocab = base.config.vocab_size
    drafter = Speculator(base.config.hidden_size, vocab).to(args.device)
    draft_loss, body = compiled(args, drafter), compiled(args, base.base_model)

    def from_text() -> tuple[Tensor, int]:
        x = random_tokens(args, vocab, args.micro, args.seq + drafter.heads + 1)
        with torch.no_grad():
            states = body(input_ids=x[:, : args.seq]).last_hidden_state
        return draft_loss(states, x[:, 1:]), args.micro * args.seq

    def from_generation() -> tuple[Tensor, int]:
        x, cache, states, sampled = random_tokens(args, vocab, args.micro, 64), None, [], []
        with torch.no_grad():
            for _ in range(args.seq):
                out = base.base_model(input_ids=x, past_key_values=cache, use_cache=True)
                cache, state = out.past_key_values, out.last_hidden_state[:, -1]
                top = base.get_output_embeddings()(state).topk(10)
                x = top.indices.gather(1, torch.multinomial(top.values.float().softmax(-1), 1))
                states.append(state)
                sampled.append(x)
        kept = torch.stack(states[: -drafter.heads], 1)
        return draft_loss(kept, torch.cat(sampled, 1)), args.micro * args.seq

    return drafter, from_text if stage == 1 else from_generation


def multitask(args: argparse.Namespace) -> Recipe:
    """CPM-Ant+ on rows of four examples, with one extra loss pass for each of seven tasks."""
    body = load_model(args).cpmant
    vocab = body.input_embedding.num_embeddings
    index = torch.arange(args.seq, device=args.device).expand(args.micro, -1)
    span, context = index // (args.seq // 4), index % (args.seq // 4) < args.seq // 8
    visible = context[:, None] | (~context[..., None] & (index[:, None] <= index[..., None]))
    mask, segment = visible & (span[:, None] == span[..., None]), context.long()

    def logits_of(x: Tensor) -> Tensor:
        hidden = body.input_embedding(x) + body.segment_embedding(segment)
        hidden = body.encoder(hidden, mask, body.position_bias(index, index, segment, segment))[0]
        return F.linear(hidden, body.input_embedding.weight).flatten(0, 1)

    forward = compiled(args, logits_of)

    def micro_batch() -> tuple[Tensor, int]:
        x = random_tokens(args, vocab, args.micro, args.seq)
        logits, targets = forward(x), x.masked_fill(context, -100)
        with torch.no_grad():
            for task in range(7):
                F.cross_entropy(logits, targets.masked_fill(span != task, -100).flatten())
        return F.cross_entropy(logits, targets.flatten()), x.numel()

    return body, micro_batch


RECIPES: dict[str, Callable[[argparse.Namespace], Recipe]] = {
    "pretrain": pretrain,
    "maskllm": maskllm,
    "lora": lora,
    "speculator1": lambda args: speculator(args, 1),
    "speculator2": lambda args: speculator(args, 2),
    "multitask": multitask,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("config", type=Path, help="a Hugging Face config.json")
    for name, default in {"seq": 512, "micro": 1, "accum": 4, "steps": 3, "warmup": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for flag in ("compile", "bf16", "full-rows"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    model, micro_batch = RECIPES[args.recipe](args)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, betas=(0.9, 0.95), fused=True)
    rates = []
    for _ in range(args.warmup + args.steps):
        start, tokens = time.perf_counter(), 0
        for _ in range(args.accum):
            with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16):
                loss, count = micro_batch()
            (loss / args.accum).backward()
            tokens += count
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        trained[-1].flatten()[0].item()  # waits for the device
        rates.append(tokens / (time.perf_counter() - start))

    host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if args.device == "cuda" else host_peak
    rate = statistics.median(rates[args.warmup :])
    print(json.dumps({"tokens_per_second": round(rate, 1), "peak_gib": round(peak / 2**30, 2)}))


if __name__ == "__main__":
    main()
