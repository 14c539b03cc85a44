"""Finds a model's files, by hub name or folder, and reads what they say about it."""

import hashlib
import json
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any

from shoal.services.engine.models import quantisation_config
from shoal.services.engine.models.hf_config import spec_of
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.tokenizer import TOKENIZER_FILES
from shoal.services.engine.weights import hub
from shoal.services.infra.errors import ShoalError, UnknownModelError, first_line
from shoal.services.infra.files import read_text

_SMALL_FILES = [
    *TOKENIZER_FILES, *quantisation_config.FILES,
    "generation_config.json", "preprocessor_config.json",
]  # fmt: skip
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
# The fields of a ModelSpec that its fingerprint includes unless they have their defaults.
_OPTIONAL = (
    "layer_attention",
    "activation",
    "embedding_scale",
    "query_scale",
    "logit_scale",
    "latent",
)
# The settings that are read from generation_config.json, each with its minimum and maximum.
_GENERATION_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "top_k": (-1, 2**31 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "max_new_tokens": (1, math.inf),
}


@dataclass(frozen=True)
class Checkpoint:
    """A model on disk, and what its configuration says about it."""

    name: str  # as the user gave it
    folder: Path
    spec: ModelSpec
    end_tokens: frozenset[int]
    fingerprint: str
    generation: Mapping[str, float]  # the defaults that the model's makers chose

    @property
    def source(self) -> str:
        """The name by which a process with another working directory finds the model."""
        return str(self.folder) if Path(self.name).expanduser().is_dir() else self.name


def open_checkpoint(name: str) -> Checkpoint:
    """Opens a model, downloading it if need be. It is checked before its weights are fetched."""
    spec = read_spec(name)
    folder = find_weights(name)
    generation = _generation_defaults(folder / "generation_config.json")
    ends = _end_tokens(folder)
    return Checkpoint(name, folder, spec, ends, fingerprint(folder, spec), generation)


def read_spec(name: str) -> ModelSpec:
    """Reads a model's shape, without downloading its weights."""
    return _read_spec(name, find_tokenizer(name))


def find_tokenizer(name: str) -> Path:
    """Returns the model's folder, without downloading its weights."""
    return _find(name, _SMALL_FILES)


def find_weights(name: str) -> Path:
    """Returns the model's folder, with the weights downloaded."""
    return _find(name, _SMALL_FILES + _WEIGHT_FILES)


def weight_files(folder: Path) -> list[Path]:
    """Returns the safetensors files of a model, which must all exist."""
    index = folder / "model.safetensors.index.json"
    names = ["model.safetensors"]
    if index.exists():
        shards = read_json(index).get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise ShoalError(f"{index} has no weight_map from tensors to files")
        names = sorted(set(map(str, shards.values())))
    for name in names:
        if not (folder / name).is_file():
            raise ShoalError(f"{folder / name} is missing; Shoal reads safetensors weights only")
    return [folder / name for name in names]


def fingerprint(folder: Path, spec: ModelSpec) -> str:
    """Hashes every weight file's bytes, and the settings that change what they compute."""
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(file_digest, weight_files(folder)))
    # Stored profiles are found by this value, so what is hashed for an existing model must never
    # change. That is why a setting counts only in the models that use it.
    scaling = spec.rope_scaling and [float(value) for value in astuple(spec.rope_scaling)]
    settings: list[object] = [spec.layers, spec.heads, spec.kv_heads, spec.norm_eps]
    settings += [spec.rope_theta, scaling]
    if spec.window:
        settings.append(spec.window)
    if spec.experts:
        settings.append([spec.experts.chosen, spec.experts.normalised])
    if spec.unrotated_dim:
        settings.append({"unturned": spec.unrotated_dim})
    if spec.experts and spec.experts.sigmoid_routing:
        settings.append(astuple(spec.experts.sigmoid_routing))
    if spec.weight_format:
        settings.append(spec.weight_format.layout)  # the tensors' shapes give the rest
    defaults = {field.name: field.default for field in fields(spec)}
    values = asdict(spec)
    settings += [{name: values[name]} for name in _OPTIONAL if values[name] != defaults[name]]
    return hashlib.sha256(json.dumps([digests, settings]).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _find(name: str, patterns: list[str]) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists() or name.startswith(("/", ".", "~")):
        raise UnknownModelError(f"unknown model {name!r}: that is not a folder")
    # Any failure of the hub's client, from a malformed name to a refused connection, means
    # the same to us. The cache is tried first so that a warm start needs no network.
    try:
        folder = hub.cached(name)
        if folder is not None and _is_complete(folder, with_weights=_WEIGHT_FILES[0] in patterns):
            return folder
        return hub.fetch(name, patterns)
    except Exception as error:
        raise UnknownModelError(
            f"unknown model {name!r}: it is not a folder, and the Hugging Face hub did not "
            f"supply it ({first_line(error)})"
        ) from error


def _is_complete(folder: Path, with_weights: bool) -> bool:
    try:
        return (folder / hub.LAST).exists() and (not with_weights or bool(weight_files(folder)))
    except ShoalError:
        return False


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that must hold a JSON object."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ShoalError(f"{path}, line {error.lineno}: {error.msg}") from error
    if not isinstance(content, dict):
        raise ShoalError(f"{path} does not hold a JSON object")
    return content


def _read_spec(name: str, folder: Path) -> ModelSpec:
    if not (folder / "config.json").exists():
        raise UnknownModelError(f"unknown model {name!r}: there is no config.json in {folder}")
    path, preprocessor = folder / "config.json", folder / "preprocessor_config.json"
    config = read_json(path)
    spec = spec_of(name, path, config, lambda: read_json(preprocessor))
    files = {file: _read_optional(folder / file) for file in quantisation_config.FILES}
    try:
        return replace(spec, weight_format=quantisation_config.read_weight_format(config, files))
    except ValueError as error:
        raise ShoalError(f"{name} has the unsupported {error}") from error


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _end_tokens(folder: Path) -> frozenset[int]:
    """Returns the configured EOS ids and the tokenizer's, which may be what ends a chat turn."""
    configs = [_read_optional(folder / name) for name in ("generation_config.json", "config.json")]
    configs.append(configs[1].get("text_config") or {})
    candidates = (config.get("eos_token_id") for config in configs)
    configured: Any = next((ids for ids in candidates if ids is not None), [])
    eos_token = _read_optional(folder / "tokenizer_config.json").get("eos_token")
    text = eos_token.get("content") if isinstance(eos_token, dict) else eos_token
    added = _read_optional(folder / "tokenizer.json").get("added_tokens", [])
    from_tokenizer = [token["id"] for token in added if token["content"] == text]
    listed = configured if isinstance(configured, list) else [configured]
    return frozenset([*listed, *from_tokenizer])


def _generation_defaults(path: Path) -> dict[str, float]:
    config = _read_optional(path)
    defaults = {name: config[name] for name in _GENERATION_RANGES if config.get(name) is not None}
    for name, value in defaults.items():
        least, most = _GENERATION_RANGES[name]
        if type(value) not in (int, float) or not least <= value <= most:
            raise ShoalError(f"{path}: {name} is {value!r}, not a number from {least} to {most}")
    return defaults | ({"temperature": 0} if config.get("do_sample") is False else {})
