"""A tiny multitask job, whose vocabulary is single letters."""

import json
import string

import numpy as np
from harness import MODELS, Job, write_records

ENTRIES = ["<pad>", "<unk>", "<mask>", "<sep>", "</n>", "</_>", "<s>", "</s>"]
ENTRIES += string.ascii_lowercase
LOSSES = ["mlm", "lm", "summarization", "qa", "en_zh", "zh_en"]


def letters(random, least, most):
    return "".join(random.choice(list("abcdefgh "), random.integers(least, most + 1)))


def task_records(count, seed):
    """So many of each built-in kind."""
    random = np.random.default_rng(seed)

    def text(most=8):
        return letters(random, 1, most)

    for _ in range(count):
        yield {"task": "lm", "text": letters(random, 40, 90), "id": 7}
        yield {"task": "sum", "passage": text(20), "abstract": text()}
        lists = {name: [text(4), text(4)] for name in ("question_list", "answer_list")}
        yield {"task": "qa", "passage": text(), **lists}
        yield {"task": "mt", "english": text(), "chinese": text()}


def write_tasks(job, table):
    (job.folder / "tasks.json").write_text(json.dumps(table))
    job.set({"multitask.tasks": "tasks.json"})


def tasks_job(folder):
    (folder / "letters.txt").write_text("\n".join(ENTRIES) + "\n")
    write_records(folder / "train.jsonl", task_records(20, seed=1))
    write_records(folder / "valid.jsonl", task_records(6, seed=2))
    settings = {"run.recipe": "multitask", "model.path": MODELS / "cpmant"}
    settings |= {"model.tokenizer": "letters.txt", "data.seq_len": 48}
    settings |= {"data.files": "train.jsonl", "data.valid_files": "valid.jsonl"}
    settings |= {"schedule.steps": 6, "schedule.global_batch": 7, "schedule.warmup_steps": 2}
    return Job(folder, settings | {"schedule.lr": 0.02})


def task_losses(run, group):
    start = f"{group}/task_loss_"
    return {k.removeprefix(start): v for k, v in run.log().items() if k.startswith(start)}
