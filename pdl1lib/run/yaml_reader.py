"""Parsing the YAML of params files and -p values, within limits that bound time and memory."""

from typing import Any, NamedTuple

import yaml

from pdl1lib.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_KEYS = 2_000
MAX_VALUES = 50_000


class _Size(NamedTuple):
    """The size of a node, with every alias expanded."""

    characters: int
    keys: int
    values: int
    depth: int


class _LimitExceededError(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Leaves types to the schema: YAML alone reads the site `NO` as false and `010` as 8. Refuses repeated keys."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth = self._max_depth = self._characters = self._keys = self._values = 0
        self._sizes: dict[yaml.Node, _Size] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count while parsing, so that a document is refused at its first node past a limit."""
        self._keys += isinstance(parent, yaml.MappingNode) and index is None
        if self.check_event(yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            if node not in self._sizes:
                raise _LimitExceededError("has an alias inside its own anchor. Remove the alias")
            self._add_size(self._sizes[node])
            return node

        before = _Size(self._characters, self._keys, self._values, self._max_depth)
        self._max_depth = self._depth
        self._add_size(_Size(len(getattr(self.peek_event(), "value", "")), 0, 1, 1))
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._sizes[node] = _Size(
            self._characters - before.characters,
            self._keys - before.keys,
            self._values - before.values,
            self._max_depth - self._depth,
        )
        self._max_depth = max(self._max_depth, before.depth)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, keys = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be text", problem_mark=key.start_mark)
            if key.value in keys:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            keys.add(key.value)
        return node

    def _add_size(self, size: _Size) -> None:
        self._characters += size.characters
        self._keys += size.keys
        self._values += size.values
        self._max_depth = max(self._max_depth, self._depth + size.depth)
        for count, limit, unit in (
            (self._max_depth, MAX_DEPTH, "levels of nesting"),
            (self._keys, MAX_KEYS, "keys"),
            (self._values, MAX_VALUES, "values"),
            (self._characters, MAX_BYTES, "characters"),
        ):
            if count > limit:
                raise _LimitExceededError(
                    f"exceeds the limit of {limit:,} {unit}, counting each alias in full. Put long lists in a table"
                )


def parse_yaml(source: Any, name: str) -> Any:
    """Parse text or a binary stream. `name` starts the error message."""
    try:
        return yaml.load(source, _Loader)
    except _LimitExceededError as error:
        raise InputError(f"{name} {error}.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last three: tags, as in `!!int a`
        raise InputError(
            f"{name} is not valid YAML: {error}\nSave it as UTF-8, indent with spaces, and put quotes around "
            "a value that starts with a sign, as in `positive: '>= 1'`."
        ) from None
