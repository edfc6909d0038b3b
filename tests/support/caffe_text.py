"""Small Caffe models for tests."""

import numpy as np


def layer(type, settings="", bottoms="data", tops="out", name=None):
    """A layer that is named as its first top."""
    links = [f'bottom: "{x}"' for x in bottoms.split()] + [f'top: "{x}"' for x in tops.split()]
    name = name or tops.split()[0]
    return f'layer {{ name: "{name}" type: "{type}" {" ".join(links)} {settings} }}\n'


def declare(**shapes):
    return "".join(
        f'input: "{name}" input_shape {{ {" ".join(f"dim: {size}" for size in shape)} }}\n'
        for name, shape in shapes.items()
    )


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)
