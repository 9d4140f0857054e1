#!/usr/bin/env python3
"""Times Transformers' greedy `generate` on one sequence, in fp32, and this machine's memory.

    decode_peer.py MODEL_FOLDER PROMPT [--tokens 128] [--compile]

The last line is JSON: tokens/s after the first token, the bytes of weights that a token reads, and
the bytes/s at which a sum reads memory.
"""

import argparse
import json
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def least_seconds(work: Callable[[], object], runs: int = 3) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(args.model)(args.prompt, return_tensors="pt")
    options = {"cache_implementation": "static"} if args.compile else {}
    if args.compile:
        model.forward = torch.compile(model.forward)

    def seconds(tokens: int) -> float:
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return least_seconds(lambda: model.generate(**inputs, **limits, **options, do_sample=False))

    speed = (args.tokens - 1) / (seconds(args.tokens) - seconds(1))
    matrices = [
        m.weight
        for m in model.modules()
        if not isinstance(m, torch.nn.Embedding) and hasattr(m, "weight")
    ]
    ones = torch.ones(1 << 28)
    figures = {"tokens_per_second": speed, "weight_bytes": sum(w.nbytes for w in matrices)}
    print(json.dumps(figures | {"bytes_per_second": ones.nbytes / least_seconds(ones.sum, 10)}))


if __name__ == "__main__":
    main()
