"""Makes a request from a seed, by growing one part of a valid one in length, count or depth."""

import base64
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shoal.loadtest.fuzz.images import grown_image
from shoal.loadtest.fuzz.samples import PROMPTS, ROUTES, ImageUrl, Json, Route, Schema
from shoal.proto import inference_pb2 as pb

FieldPath = tuple[Any, ...]
"""The keys and indices that lead to a part of a request."""

_UNITS = ("a", "1", " ", "\n", "a?", "(a|b)*", "(", "[", "\\", "🐟", "<|im_end|>", "a{9}", "\0")
_MOST_DEPTH = 300  # beyond every limit, and within what Python can write
# A flag cannot grow, a number has few ways to, and an image has many.
_WEIGHTS: dict[type, int] = {bool: 0, int: 1, float: 1, ImageUrl: 40}
_GRPC_REQUESTS = {"Tokenize": pb.TokenizeRequest, "Detokenize": pb.DetokenizeRequest}


@dataclass(frozen=True)
class FuzzCase:
    """An encoded request, and a description of what was changed in it."""

    seed: int
    route: Route
    change: str
    payload: bytes

    def __str__(self) -> str:
        return f"seed {self.seed}, {self.route.name}, {self.change} ({len(self.payload):,} bytes)"


def case_of(seed: int, most_bytes: int) -> FuzzCase:
    """Returns a seed's case. Sizes are spread over the powers of two, half over the largest few."""
    rng = random.Random(seed)
    choices = [(route, path) for route in ROUTES for path in _paths(route.fields) if path]
    kinds = [type(_at(route.fields, path)) for route, path in choices]
    weights = [_WEIGHTS.get(kind, 4) for kind in kinds]
    [(route, path)] = rng.choices(choices, weights)
    size = max(int(most_bytes / 2 ** rng.uniform(0, rng.choice((7, 20)))), 2)
    how, grown = _grown(_at(route.fields, path), size, rng, _is_typed(route, path))
    replaced = PROMPTS if path[0] in PROMPTS else ()
    minimal = {name: value for name, value in route.minimal.items() if name not in replaced}
    request = _as_sent(minimal | {path[0]: _with(route.fields[path[0]], path[1:], grown)})
    return FuzzCase(seed, route, f"{'.'.join(map(str, path))}: {how}", _encoded(route, request))


def _grown(value: Any, size: int, rng: random.Random, is_typed: bool) -> tuple[str, Any]:
    """Grows a value to about `size` bytes, and says how. One that `is_typed` keeps its shape."""
    if isinstance(value, ImageUrl) and rng.random() < 0.8:
        how, file = grown_image(size * 3 // 4, rng)
        return how, f"data:image/*;base64,{base64.b64encode(file).decode()}"
    if isinstance(value, str):
        first, unit = rng.choice((value, "<|im_end|>")), rng.choice(_UNITS)
        count = size // len(json.dumps(unit, ensure_ascii=False)[1:-1].encode())
        return f"{first!r} and {count} of {unit!r}", first + unit * count
    if isinstance(value, int | float):
        number = type(value)(rng.choice((-1, 1)) * 2 ** rng.randrange(31 if is_typed else 200))
        return f"{number}", number
    count, depth = max(size // (len(json.dumps(value)) + 8), 2), min(size, _MOST_DEPTH)
    ways = ["count"] if is_typed else ["count", "depth"]
    if isinstance(value, dict) and "$defs" in value:
        ways += ["chain", "doubling"]
    how = rng.choice(ways)
    if how == "depth":
        nested = value
        for _ in range(depth := rng.randint(1, depth)):
            nested = [nested] if isinstance(value, list) else {next(iter(value)): nested}
        return f"{depth} levels", type(value)(nested)
    if how != "count":
        return f"a {how} of {size // 64} references", type(value)(_linked(size // 64, how))
    if isinstance(value, list):
        return f"{count} times over", value * count
    key, inner = next(iter(value.items()))
    if is_typed and isinstance(key, str):  # a message, whose fields are fixed
        return "as it is", value
    return f"{count} keys", type(value)({type(key)(at): inner for at in range(count)} | value)


def _linked(count: int, how: str) -> Json:
    """Returns a flat schema in which each definition refers to the next, once or twice."""
    links: list[Json] = [{"$ref": f"#/$defs/{at + 1}"} for at in range(count)]
    if how == "doubling":
        links = [{"allOf": [link, link]} for link in links]
    definitions = {str(at): item for at, item in enumerate([*links, {"type": "object"}])}
    return {"$ref": "#/$defs/0", "$defs": definitions}


def _is_typed(route: Route, path: FieldPath) -> bool:
    """Says whether protobuf fixes the shape of the part at this path."""
    ancestors = (_at(route.fields, path[:end]) for end in range(len(path) + 1))
    return not route.is_http and not any(isinstance(item, Schema) for item in ancestors)


def _paths(value: Any) -> Iterator[FieldPath]:
    yield ()
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from ((key, *rest) for rest in _paths(value[key]))


def _at(value: Any, path: FieldPath) -> Any:
    return _at(value[path[0]], path[1:]) if path else value


def _with(value: Any, path: FieldPath, part: Any) -> Any:
    """Returns a copy of the value in which the part at this path is replaced."""
    if not path:
        return part
    changed = type(value)(value)
    changed[path[0]] = _with(value[path[0]], path[1:], part)
    return changed


def _as_sent(value: Any) -> Any:
    """Writes every `Schema` within the value as JSON text."""
    if isinstance(value, Schema):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return {key: _as_sent(item) for key, item in value.items()}
    return [*map(_as_sent, value)] if isinstance(value, list) else value


def _encoded(route: Route, request: Json) -> bytes:
    if route.is_http:
        return json.dumps(request, ensure_ascii=False).encode()
    message = _GRPC_REQUESTS.get(route.name, pb.GenerateRequest)(**request)
    return bytes(message.SerializeToString())
