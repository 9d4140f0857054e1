"""Reads masks as a user would, and checks exports against them."""

import numpy as np
from harness import assert_identical, read_arrays, read_attributes, read_config, read_tensors

from reference import candidates


def as_output_by_input(name, values):
    """GPT-2 stores its matrices transposed."""
    return values.T if name.startswith("transformer.") else values


def linear_weights(model):
    """The matrices of the blocks but for routers, as [output, input]."""
    is_gpt2 = read_config(model)["model_type"] == "gpt2"
    return {
        name: values.T if is_gpt2 else values
        for name, values in read_tensors(model).items()
        if values.ndim == 2 and (".h." in name or ".layers." in name) and ".gate." not in name
    }


def read_masks(path):
    """Decodes mask.h5 as docs/runs.md describes it."""
    attributes = read_attributes(path)
    table = candidates(attributes["n"], attributes["m"])
    places = len(table) ** np.arange(attributes["groups_per_byte"])
    masks = {}
    for name, packed in read_arrays(path).items():
        choices = packed[..., None] // places % len(table)
        inputs = read_attributes(path, name)["inputs"]
        masks[name.removeprefix("masks/")] = table[choices].reshape(len(packed), -1)[:, :inputs]
    return masks


def exported_masks(run):
    return read_masks(run.export / "mask.h5")


def share_of_equal_groups(actual, expected, m=4):
    assert actual.keys() == expected.keys()
    equal = [(actual[name] == mask).reshape(-1, m).all(axis=1) for name, mask in expected.items()]
    return np.concatenate(equal).mean()


def assert_masked(export, base, n=2, m=4, dense_layers=()):
    """The export is the base, bit for bit, but for the +0 that its mask file asks for."""
    masks, dense = read_masks(export / "mask.h5"), linear_weights(base)
    assert masks.keys() == dense.keys() - set(dense_layers)
    assert all((mask.reshape(-1, m).sum(axis=1) == n).all() for mask in masks.values())
    expected = {name: np.where(masks.get(name, True), dense[name], 0) for name in dense}
    assert_identical(read_tensors(export) | linear_weights(export), read_tensors(base) | expected)
