"""Pickling the functions among a layer's attributes, which may be lambdas or closures."""

import pickle
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple


def with_functions_by_value(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes to pickle. They are unpickled as the ones that were given."""
    return {k: _ByValue(x) if isinstance(x, FunctionType) else x for k, x in attributes.items()}


class _ByValue(NamedTuple):
    """Python's own pickle would carry only the function's name."""

    function: FunctionType

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        import cloudpickle  # type: ignore[import-untyped]

        return pickle.loads, (cloudpickle.dumps(self.function),)
