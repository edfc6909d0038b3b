"""Ensembles of decision trees."""

import math

import numpy as np

from lamella import layers
from lamella.formats.onnx.writing.draft import Draft, writes
from lamella.formats.onnx.writing.values import Value
from lamella.layers.trees import Aggregate, Comparison, TreeSplit


@writes(layers.TreeEnsemble)
def tree_ensemble(draft: Draft, layer: layers.TreeEnsemble, x: Value) -> Value:
    splits, roots = [TreeSplit(*split) for split in layer.splits], list(layer.roots)
    for index, root in enumerate(roots):
        if root < 0:  # ONNX's trees start with a split.
            roots[index] = len(splits)
            splits.append(TreeSplit(0, Comparison.LESS, (0.0,), root, root))
    sets = [split.values for split in splits if split.comparison == Comparison.MEMBER]
    members = [value for values in sets for value in (*values, math.nan)]
    dtype, branches = np.dtype(x.dtype or np.float32), {}
    for side in ("true", "false"):
        targets = [getattr(split, f"if_{side}") for split in splits]
        branches[f"nodes_{side}nodeids"] = [max(target, ~target) for target in targets]
        branches[f"nodes_{side}leafs"] = [int(target < 0) for target in targets]
    return draft.add(
        "ai.onnx.ml.TreeEnsemble",
        x,
        tree_roots=roots,
        n_targets=layer.targets,
        aggregate_function=list(Aggregate).index(layer.aggregate),
        leaf_targetids=[target for target, _ in layer.leaves],
        leaf_weights=np.array([weight for _, weight in layer.leaves], dtype),
        nodes_featureids=[split.feature for split in splits],
        nodes_modes=np.array([list(Comparison).index(s.comparison) for s in splits], np.uint8),
        nodes_splits=np.array([(*split.values, 0)[0] for split in splits], dtype),
        nodes_missing_value_tracks_true=[int(split.true_if_missing) for split in splits],
        membership_values=np.array(members, dtype) if members else None,
        **branches,
    )
