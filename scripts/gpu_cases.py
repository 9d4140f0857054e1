"""What scripts/gpu-check.sh trains. A new recipe adds its rows here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Small:
    """A recipe on a shape cut down to two narrow layers, to be compared with the CPU."""

    recipe: str
    shape: str
    precisions: tuple[str, ...] = ("fp32", "bf16", "fp16", "fp8")
    keys: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.recipe} {self.shape.partition('-')[0]}"


# Rounding the weights would change a prior, and so hide the differences that matter.
MASKED = Small("maskllm", "llama-3.2-1b", keys=("maskllm.prior=none",))
DENSE = Small("pretrain", "qwen2.5-1.5b")
EXPERTS = Small("pretrain", "mixtral-8x7b", ("fp32",), ("optimizer.kind=muon",))

SMALL = [
    MASKED,
    Small("maskllm", "gpt2-124m", ("fp32",), ("maskllm.noise=1", "maskllm.n=4", "maskllm.m=8")),
    DENSE,
    Small("pretrain", "gpt2-124m", ("bf16",), ("model.dropout=0.1", "optimizer.moments=bf16")),
    EXPERTS,
    Small("lora", "llama-3.2-1b", keys=("lora.dropout=0.1", "lora.tokens=3,5")),
    # Rounding would soon lead to another text, except in fp32.
    Small("speculator", "llama-3.2-1b", ("fp32",), ("speculator.generate_len=16",)),
    Small(
        "multitask",
        "cpm-ant-plus-small",
        keys=("schedule.decay=constant", "schedule.warmup_steps=0"),
    ),
]

# Tried on two ranks, beside plain data parallelism.
LAYOUTS = {
    MASKED: ("parallel.tensor=2", "parallel.pipeline=2", "parallel.context=2"),
    DENSE: ("parallel.shard=full", "parallel.shard=none"),
    EXPERTS: ("parallel.expert=2",),
}

# compute-sanitizer's tool, the case and its precision.
SANITIZED = [
    *(("memcheck", case, "bf16") for case in SMALL),
    ("memcheck", DENSE, "fp8"),
    ("racecheck", MASKED, "fp8"),
]


@dataclass(frozen=True)
class Case:
    """A timed run on mock data. The cases of one stage must fit its time together."""

    stage: str
    recipe: str
    shape: str
    precision: str
    seq_len: int
    rows: int  # per update
    updates: int  # the first is not timed; a single one follows a short run that warms up
    must: float  # tokens/s on one H100
    goal: float
    keys: tuple[str, ...] = ()
    peer_micro_batches: tuple[int, ...] = ()  # compiled PyTorch runs at each
    relative: bool = False  # the targets are multiples of PyTorch's best

    @property
    def name(self) -> str:
        return f"{self.recipe} {self.shape} {self.precision}"

    def overrides(self) -> list[str]:
        keys = ["run.benchmark=T", f"run.precision={self.precision}", *self.keys]
        keys += [f"data.seq_len={self.seq_len}", f"schedule.global_batch={self.rows}"]
        return [*keys, f"schedule.steps={self.updates}"]


BF16_MOMENTS = ("optimizer.moments=bf16",)
# The work of the published method, which the targets and the PyTorch baseline are for.
PUBLISHED_WORK = ("maskllm.prior=none", "maskllm.distillation=0")

# fmt: off
CASES = [
    Case("maskllm-7b", "maskllm",  "llama-2-7b",   "bf16", 4096, 256, 1, 10_000, 16_000,
         PUBLISHED_WORK + BF16_MOMENTS),
    Case("maskllm-1b", "maskllm",  "llama-3.2-1b", "bf16", 4096,  32, 4,      2,      4,
         PUBLISHED_WORK, peer_micro_batches=(4, 2), relative=True),
    Case("dense-1.5b", "pretrain", "qwen2.5-1.5b", "fp8",  1024, 512, 3, 73_000, 85_000),
    Case("dense-1.5b", "pretrain", "qwen2.5-1.5b", "bf16", 1024, 512, 3, 59_000, 65_000,
         peer_micro_batches=(8,)),
    Case("dense-7b",   "pretrain", "qwen2.5-7b",   "bf16", 1024, 512, 2, 14_000, 15_500,
         BF16_MOMENTS),
    Case("dense-7b",   "pretrain", "qwen2.5-7b",   "fp8",  1024, 512, 2, 19_500, 22_000,
         BF16_MOMENTS),
    Case("lora-8b",    "lora",     "llama-3-8b",   "bf16", 4096,  32, 4, 18_000, 18_000,
         ("lora.rank=16",)),
    Case("lora-8b",    "lora",     "llama-3-8b",   "fp8",  4096,  32, 4, 18_000, 25_000,
         ("lora.rank=16",)),
]
# fmt: on
