"""YAML whose scalars stay text, so that the schema alone decides what they mean.

YAML's own typing would turn a class called `no` into False and a site called `010` into 8.
"""

from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from fedlens.errors import ParamsError

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        # Walks aliases as if expanded: a few lines of them can stand for billions of values.
        pending, seen = [node], 0
        while pending:
            current = pending.pop()
            if isinstance(current, yaml.MappingNode):
                _refuse_repeated_keys(current)
                pending += [value for _, value in current.value]
            elif isinstance(current, yaml.SequenceNode):
                pending += current.value
            seen += 1
            if seen + len(pending) > MAX_VALUES:
                raise yaml.YAMLError(f"it expands to more than {MAX_VALUES:,} values")
        return super().construct_document(node)


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if str(key.value) in seen:
            raise yaml.MarkedYAMLError(
                problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
            )
        seen.add(str(key.value))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, Loader=_TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ParamsError(
            f"{origin}{line} is not valid YAML: {error.problem}. Use plain spaces, and put "
            "text that holds ':', '#' or a backslash in single quotes."
        ) from error
    except yaml.reader.ReaderError as error:
        raise ParamsError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ParamsError(f"{origin} cannot be read: {error}. Simplify it.") from error
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise ParamsError(
            f"{origin} has a tag such as !!int before a value of another kind. Remove the tag."
        ) from error


# A site reads its settings again for each message.
_parse_once = lru_cache(8)(parse_yaml)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ParamsError(
            f"Cannot read the params file {path}: {error.strerror}. Check the path."
        ) from error
    if len(content) > MAX_BYTES:
        raise ParamsError(f"{path} is over {MAX_BYTES // 1024} KB. Is it really a params file?")
    tree = deepcopy(_parse_once(content, str(path)))
    if not isinstance(tree, dict | None):
        raise ParamsError(f"{path} must hold 'key: value' lines, as params/demo.yaml does.")
    return tree or {}


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Read `key=value` from a command line. Only lists, mappings, quotes and null are parsed."""
    key, equals, value = assignment.partition("=")
    if not (key and equals):
        raise ParamsError(f"'{assignment}' is not a setting. Write key=value, as in seed=1.")
    if value.startswith(("[", "{", "'", '"')) or value in ("", "null"):
        return key, parse_yaml(value, f"The value of {key}")
    return key, value
