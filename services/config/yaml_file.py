"""Reads a YAML file of settings, refusing what YAML itself would silently drop."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from shoal.services.infra.errors import ShoalError, first_line
from shoal.services.infra.files import read_text

Place = tuple[str, ...]  # the names that lead to a value

_LONG_WORD = re.compile(r" '[^' ]{16,}'")  # which may be a key, pasted in place of its hash


def read_mapping(path: Path, exact_names: bool = False) -> dict[str, Any]:
    """Returns a file's mapping.

    At its top level `a-b` is the same name as `a_b`, unless names are to be exact.
    """
    return read_with_lines(path, exact_names)[0]


def read_with_lines(
    path: Path, exact_names: bool = False
) -> tuple[dict[str, Any], dict[Place, int]]:
    """Returns a file's mapping, and the line of each name down to the third level."""
    text = read_text(path)
    try:
        content = yaml.safe_load(text)
        tree = yaml.compose(text, yaml.SafeLoader)  # which, unlike a dict, keeps repeated names
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ShoalError(f"{path}{where}: {_LONG_WORD.sub('', str(error.problem))}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ShoalError(f"{path}: {first_line(error)}") from error
    except (LookupError, AttributeError) as error:  # as PyYAML raises for `!!bool y`
        raise ShoalError(f"{path}: a value does not fit its `!!` tag") from error
    if not isinstance(content, dict | None):
        raise ShoalError(f"{path} should hold lines of the form `name: value`")
    dash = "-" if exact_names else "_"
    lines: dict[Place, int] = {}
    for (first, *rest), line in _places(tree, depth=3):
        if (place := (first.replace("-", dash), *rest)) in lines:
            raise ShoalError(f"{path}, line {line}: {'.'.join(place)} is set twice")
        lines[place] = line
    return {str(name).replace("-", dash): value for name, value in (content or {}).items()}, lines


def _places(node: yaml.Node | None, depth: int) -> Iterator[tuple[Place, int]]:
    for key, value in node.value if depth and isinstance(node, yaml.MappingNode) else ():
        yield (str(key.value),), key.start_mark.line + 1
        for inner, line in _places(value, depth - 1):
            yield (str(key.value), *inner), line
