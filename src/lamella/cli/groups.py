"""Options that come in groups, which Typer has no notion of.

A command takes a whole group as one parameter, whose type is a dataclass of the options.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it: with its own options, and then those of each group."""
    parameters = _parameters(command)
    groups: dict[str, Any] = {
        x.name: x.annotation for x in parameters if dataclasses.is_dataclass(x.annotation)
    }
    members = {name: _parameters(group) for name, group in groups.items()}
    flat = [x for x in parameters if x.name not in groups]
    flat += (member for name in groups for member in members[name])

    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{x.name: values.pop(x.name) for x in members[name]})
        command(**values)

    call.__doc__ = command.__doc__
    call.__annotations__ = {x.name: x.annotation for x in flat}
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return call


def _parameters(function: Any) -> list[inspect.Parameter]:
    """As keywords, which may stand in any order whether or not they have a default."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [x.replace(kind=x.KEYWORD_ONLY) for x in parameters]
