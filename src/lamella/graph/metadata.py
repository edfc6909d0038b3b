"""What a model says about itself."""

from dataclasses import dataclass, field


@dataclass
class Metadata:
    """Notes that do not change what a network computes. They survive copying and saving."""

    name: str = ""
    description: str = ""
    graph_description: str = ""
    producer: str = ""
    producer_version: str = ""
    domain: str = ""
    version: int = 0
    properties: dict[str, str] = field(default_factory=dict)
    # For inputs that take any size: the shape that the file states, by the input's name.
    usual_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The nodes that have no name in the file, and so go by that of their first output.
    unnamed_nodes: set[str] = field(default_factory=set)
