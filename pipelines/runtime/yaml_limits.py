"""Refusing YAML whose aliases would expand without bound. Nine short lines can stand for 387 million values."""

from typing import BinaryIO

import yaml

MOST_VALUES = 20_000
"""A config that sets everything has about 300."""


def require_small(stream: BinaryIO) -> None:
    """Raises `yaml.YAMLError`, and otherwise leaves the stream at its start. No alias is expanded to count it."""
    sizes: dict[yaml.Node, int] = {}

    def size(node: yaml.Node) -> int:
        if node not in sizes:
            # Until it is counted, so that an alias inside its own anchor is too large.
            sizes[node] = MOST_VALUES
            children = node.value if isinstance(node, yaml.SequenceNode) else []
            if isinstance(node, yaml.MappingNode):
                children = [part for pair in node.value for part in pair]
            sizes[node] = 1 + sum(map(size, children))
        return sizes[node]

    if (root := yaml.compose(stream, yaml.SafeLoader)) and size(root) > MOST_VALUES:
        raise yaml.YAMLError(f"with its aliases expanded it holds more than {MOST_VALUES:,} values; nest fewer aliases")
    stream.seek(0)
