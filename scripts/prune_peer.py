#!/usr/bin/env python3
"""Wanda and SparseGPT in plain PyTorch, as their papers state them.

    prune_peer.py sparsegpt_update MODEL --rows 128 --seq 1024

It is the reference for llmtrain's priors, and the baseline for their speed. The last line is JSON:
the seconds that calibration and pruning took on random tokens.
"""

import argparse
import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

METHODS = ["wanda", "sparsegpt", "sparsegpt_update"]
BLOCK = 128


def keep_largest(scores: Tensor, n: int, m: int) -> Tensor:
    groups = scores.reshape(-1, m)
    kept = groups.topk(n, dim=1).indices
    return torch.zeros_like(groups, dtype=torch.bool).scatter_(1, kept, True).view(scores.shape)


def sparsegpt(weight: Tensor, hessian: Tensor, n: int, m: int, update: bool) -> Tensor:
    """Returns the mask, and with `update` changes the weights."""
    dead = hessian.diagonal() == 0
    hessian.diagonal()[dead] = 1
    hessian.diagonal().add_(0.01 * hessian.diagonal().mean())
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    upper = torch.linalg.cholesky(inverse, upper=True)
    work = (weight * ~dead).contiguous()
    if not update:
        return keep_largest((work / upper.diagonal()).square(), n, m)

    mask = torch.zeros_like(work, dtype=torch.bool)
    width = BLOCK // m * m
    for first in range(0, work.shape[1], width):
        block, later = slice(first, first + width), slice(first + width, None)
        w, u, kept = work[:, block].clone(), upper[block, block], mask[:, block]
        errors = torch.zeros_like(w)
        for j in range(w.shape[1]):
            if j % m == 0:
                group = slice(j, j + m)
                kept[:, group] = keep_largest((w[:, group] / u.diagonal()[group]).square(), n, m)
            errors[:, j] = w[:, j] * ~kept[:, j] / u[j, j]
            w[:, j:].addr_(errors[:, j], u[j, j:], alpha=-1)
        work[:, block] = w
        work[:, later].addmm_(errors, upper[block, later], alpha=-1)
    weight.copy_(work)
    return mask


class InputSums:
    """A forward hook that sums x x^T over a layer's inputs, or for Wanda only its diagonal."""

    def __init__(self, diagonal_only: bool) -> None:
        self.diagonal_only = diagonal_only
        self.total: Any = 0

    def __call__(self, _layer: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].flatten(0, -2)
        self.total += x.square().sum(0) if self.diagonal_only else x.T @ x


def first_inputs(
    model: nn.Module, block: nn.Module, ids: Tensor
) -> tuple[Tensor, Callable[..., Any]]:
    """What the model hands its first block, and how it calls any block on such rows."""
    seen: list[Any] = []

    def intercept(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen.extend([args, kwargs])
        raise InterruptedError

    with (
        block.register_forward_pre_hook(intercept, with_kwargs=True),
        contextlib.suppress(InterruptedError),
    ):
        model(ids, use_cache=False)
    args, kwargs = seen
    return args[0], lambda any_block, x: any_block(x, *args[1:], **kwargs)


def prune(
    model: nn.Module, ids: Tensor, method: str, order: str, n: int = 2, m: int = 4
) -> dict[str, Tensor]:
    """Prunes the model in place. Returns each matrix's mask as [output, input], by its name."""
    model.requires_grad_(False)
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    names = {module: name for name, module in model.named_modules()}
    batches = ids.split(max(1, 1024 // ids.shape[1]))
    streams, calls = zip(*(first_inputs(model, blocks[0], rows) for rows in batches), strict=True)

    def through(block: nn.Module) -> tuple[Tensor, ...]:
        return tuple(call(block, x) for call, x in zip(calls, streams, strict=True))

    masks = {}
    for block in blocks:
        layers = [layer for layer in block.modules() if isinstance(layer, nn.Linear | Conv1D)]
        sums = {layer: InputSums(method == "wanda") for layer in layers}
        with contextlib.ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(sums[layer]))
            dense_outputs = through(block)
        for layer in layers:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            total = sums[layer].total
            if method == "wanda":
                mask = keep_largest(weight.abs() * total.sqrt(), n, m)
            else:
                mask = sparsegpt(weight, 2 / len(ids) * total, n, m, method == "sparsegpt_update")
            weight.mul_(mask)
            masks[f"{names[layer]}.weight"] = mask
        streams = dense_outputs if order == "dense" or block is blocks[-1] else through(block)
    return masks


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--seq", type=int, default=1024)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    ids = torch.randint(model.config.vocab_size, (args.rows, args.seq))
    start = time.perf_counter()
    prune(model, ids, args.method, "dense" if args.method == "sparsegpt" else "pruned")
    print(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
