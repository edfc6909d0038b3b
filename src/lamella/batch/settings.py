"""What a job's results depend on, as JSON, so that a resumed job can tell if they are its own."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from lamella.graph import Constant, Network
from lamella.graph.terminals import digest_of
from lamella.images import Preparation


def settings_of(
    network: Network, preparation: Preparation, options: Mapping[str, Any]
) -> dict[str, Any]:
    """The keys are also the words for a message about what differs."""
    return {
        "model": _digest(network),
        "precision": options.get("precision", "fp32"),
        "choice of outputs": options.get("outputs"),
        "preparation of pictures": {
            name: np.ravel(value).tolist() for name, value in asdict(preparation).items()
        },
    }


def _digest(network: Network) -> str:
    """A hash of the layers and their weights, whichever files they came from."""

    def spelt(value: Any) -> object:
        if isinstance(value, Network):
            return _digest(value)
        if isinstance(value, np.ndarray):
            return digest_of(value)
        if isinstance(value, list | tuple):
            return list(map(spelt, value))
        # The text of a function or of a user's object has an address, which differs in every run.
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))

    parts = [
        x.digest
        if isinstance(x, Constant)
        else (x.type, [s.name for s in x.sources], spelt(list(x.attributes.items())))
        for x in network
    ]
    text = ascii((parts, [output.name for output in network.outputs]))
    return hashlib.sha256(text.encode()).hexdigest()
