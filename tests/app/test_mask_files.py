"""Masks go out and come back in, as mask.h5 and as the MaskLLM authors' .npz."""

import shutil

import h5py
import numpy as np
import pytest
from harness import (
    MODELS,
    ROOT,
    STOPPED,
    assert_identical,
    copy_model,
    describe_model,
    read_tensors,
    tiny_job,
)
from safetensors.numpy import save_file

from masks import as_output_by_input, assert_masked, exported_masks, linear_weights, read_masks

FIRST = "transformer.h.0.attn.c_attn.weight"
# One of each layout: transposed, interleaved by head, split, and with experts.
FAMILIES = ["gpt2", "gpt_neox", "llama", "mixtral"]


def packed(masks):
    """As the authors' tool packs them: by the layout of the model's own tensors."""
    return {f"{name}.mask": np.packbits(as_output_by_input(name, m)) for name, m in masks.items()}


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    jobs = {name: tiny_job(tmp_path_factory.mktemp(name), "maskllm", name) for name in FAMILIES}
    settings = ("schedule.lr=0.02", "maskllm.export_npz=T")
    return {family: job.train(*settings, ranks=2) for family, job in jobs.items()}


@pytest.fixture
def applying(tmp_path, learned):
    """A job that applies a mask to GPT-2, with a learned one beside it in both formats."""
    job = tiny_job(tmp_path, "maskllm", "gpt2")
    job.set({"schedule.steps": 0})
    shutil.copy(learned["gpt2"].export / "mask.h5", tmp_path)
    shutil.copy(learned["gpt2"].export / "mask_compressed.npz", tmp_path / "mask.npz")
    return job


@pytest.mark.parametrize("family", FAMILIES)
def test_numpy_reads_the_exported_npz(learned, family):
    run = learned[family]
    with np.load(run.export / "mask_compressed.npz") as arrays:
        assert_identical(dict(arrays), packed(exported_masks(run)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["mask.h5", "mask_compressed.npz", "."])
def test_no_updates_apply_a_mask_file(tmp_path, learned, family, name):
    export = learned[family].export
    job = tiny_job(tmp_path, "maskllm", family)
    run = job.train("schedule.steps=0", f"maskllm.prior={export / name}", ranks=3)
    assert_identical(read_tensors(run.export), read_tensors(export))
    assert_identical(exported_masks(run), exported_masks(learned[family]))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_made_from_zeros_may_lack_a_kept_weight_that_is_zero(applying, learned, save):
    masks = exported_masks(learned["gpt2"])
    model = copy_model("gpt2", applying.folder / "model")
    tensors = read_tensors(model)
    column = np.flatnonzero(masks[FIRST][5])[1]
    tensors[FIRST][column, 5] = 0
    save_file(tensors, model / "model.safetensors")
    not_zero = {name: masks[name] & (w != 0) for name, w in linear_weights(model).items()}
    with (applying.folder / "theirs.NPZ").open("wb") as file:
        save(file, **packed(not_zero))
    run = applying.train(f"model.path={model}", "maskllm.prior=theirs.NPZ")
    assert_identical(exported_masks(run), masks)


def test_a_learned_mask_is_the_prior_of_another_run_which_then_does_without_it(applying, learned):
    applying.set({"schedule.steps": 6, "maskllm.prior": "mask.h5"})
    start = applying.train("run.stop_at=2", status=STOPPED)
    assert_identical(read_masks(start.path / "prior.h5"), exported_masks(learned["gpt2"]))
    (applying.folder / "mask.h5").unlink()
    run = applying.train()
    (row,) = (line for line in run.stdout.splitlines() if "mask file prior" in line)
    expected = learned["gpt2"].log()["valid/perplexity"][-1]
    assert float(row.split()[-1]) == pytest.approx(expected, rel=1e-5)


def test_a_lost_prior_does_not_cost_the_export(job):
    (job.train("run.stop_at=2", status=STOPPED).path / "prior.h5").unlink()
    run = job.train()
    assert "leaving the prior out" in run.stdout
    assert_masked(run.export, MODELS / "llama")


def test_a_mask_for_other_weights_needs_the_deck_to_say_so(applying):
    sibling = tiny_job(applying.folder, "pretrain", "gpt2").train(into="sibling").export
    applying.set({"model.path": sibling, "maskllm.prior": "mask.h5"})
    applying.refused(naming=["mask.h5", "another model", "maskllm.allow_other_base"], ranks=2)
    assert_masked(applying.train("maskllm.allow_other_base=T").export, sibling)


@pytest.mark.parametrize("file", ["mask.h5", "mask.npz"])
@pytest.mark.parametrize("command", [None, "check"])
def test_a_mask_of_another_shape_or_pattern_is_refused(applying, file, command):
    wider = describe_model(applying.folder / "wider", "gpt2", n_inner=40)
    applying.set({"maskllm.prior": file})
    for overrides, naming in [
        ([f"model.path={MODELS / 'llama'}"], ["no mask for model.layers.0", "another model"]),
        ([f"model.path={wider}", "model.init=random"], ["h.0.mlp.c_fc", "another model"]),
        (["maskllm.n=1"], ["1:4", "maskllm.n"]),
        (["maskllm.n=3"], ["3:4", "maskllm.n"]),
    ]:
        applying.refused(*overrides, naming=[file, *naming], command=command)


@pytest.mark.parametrize("file", ["mask.h5", "mask.npz"])
def test_a_cut_off_mask_is_refused(applying, file):
    path = applying.folder / file
    path.write_bytes(path.read_bytes()[:-200])
    applying.refused(f"maskllm.prior={file}", naming=[file])


def test_damage_inside_a_mask_is_refused(applying, learned):
    with h5py.File(applying.folder / "mask.h5", "r+") as file:
        file[f"masks/{FIRST}"][-1, 0] = 216
    applying.refused("maskllm.prior=mask.h5", naming=[FIRST, "damaged"], ranks=2)

    arrays, path = packed(exported_masks(learned["gpt2"])), applying.folder / "mask.npz"
    np.savez(path, **arrays)
    bits = arrays[f"{FIRST}.mask"]
    path.write_bytes(path.read_bytes().replace(bits.tobytes(), (~bits).tobytes()))
    applying.refused("maskllm.prior=mask.npz", naming=[FIRST, "damaged"])
    np.savez(path, **{name: np.unpackbits(bits).astype(bool) for name, bits in arrays.items()})
    applying.refused("maskllm.prior=mask.npz", naming=[FIRST, "not packed into bits"])


def test_a_misspelt_prior_lists_the_choices(applying):
    applying.refused("maskllm.prior=sparsgpt", naming=["no such file", "'sparsegpt'"])


def test_a_mask_takes_under_seven_tenths_of_a_bit_per_weight(job):
    job.set({"model.path": ROOT / "inputs/shapes/distilgpt2.json", "model.init": "random"})
    run = job.train("schedule.steps=0", "maskllm.prior=magnitude")
    weights = sum(mask.size for mask in exported_masks(run).values())
    assert 8 * (run.export / "mask.h5").stat().st_size < 0.7 * weights
    shutil.rmtree(run.path)
