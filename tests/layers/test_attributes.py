"""The layers' attributes: which are public, and what a wrong value is told."""

import dataclasses
from enum import StrEnum

import numpy as np
import pytest

from lamella import ModelError, layers
from lamella.graph import Kind
from scripts.layer_table import PAGE, page, public_layers

X = np.ones((1, 2, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("layer", "others", "message"),
    [
        (layers.Transpose(1), [], "permutation must be a sequence of whole numbers"),
        (layers.Normalization(axes=1), [], "axes must be a sequence of whole numbers"),
        (layers.Normalization(epsilon=np.ones(2)), [], "epsilon must be one number"),
        (layers.Resize(axes=0), [[8]], "axes must be a sequence of whole numbers"),
        (layers.Activation("leaky_relu", np.ones(2)), [], "alpha must be one number"),
        (layers.Split(1, np.ones(2, int)), [], "lengths as its second input"),
        (layers.Reduce("sum", [2, 3]), [], "axes as the second input"),
        (layers.Pooling("max", 2, pre_padding=((1, 1), 1)), [], "pre_padding must be 2 whole"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(layer, others, message):
    with pytest.raises(ModelError, match=message):
        layer.run(X, *others)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.Shape(1.5), "Shape's start must be a whole number, not 1.5"),
        (lambda: layers.Scatter(axis=0.0), "axis must be a whole number"),
        (lambda: layers.Split(1, [1, 1]), r"count must be a whole number, not \[1, 1\]"),
        (lambda: layers.GatherND(None), "must be a whole number, not None"),
        (lambda: layers.Normalization(epsilon="1e-5"), "epsilon must be a number"),
        (lambda: layers.Cast(None), "must be an element type"),
        (lambda: layers.If(1, 2), "must be a Network"),
        (lambda: setattr(layers.Flatten(), "axis", None), "axis must be a whole number"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused_at_once(make, message):
    with pytest.raises(ModelError, match=message):
        make()


def test_every_choice_of_a_public_layer_is_public():
    classes = filter(dataclasses.is_dataclass, public_layers())
    types = {field.type for cls in classes for field in dataclasses.fields(cls)}
    choices = {t for t in types if isinstance(t, type) and issubclass(t, StrEnum)}
    assert {t for t in choices if getattr(layers, t.__name__, None) is not t} == {Kind}


def test_the_page_is_current_and_has_every_public_name():
    written = PAGE.read_text(encoding="utf-8")
    assert written == page(), "run: python scripts/layer_table.py"
    assert [name for name in layers.__all__ if f"`{name}`" not in written] == []
