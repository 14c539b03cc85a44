"""OverFill: a narrower model decodes from the cache that the full one has made of the prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shoal.services.engine.decoder import Decoder
from shoal.services.engine.model import Model
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.checkpoint import open_checkpoint, read_spec
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.engine.weights.tensors import Weights
from shoal.services.infra.errors import ShoalError

_IN_COMMON = (
    "layers", "heads", "kv_heads", "head_dim", "vocabulary", "context", "rope_theta",
    "rope_scaling", "window", "recurrence", "unturned",
)  # fmt: skip


@dataclass(frozen=True)
class DecodeModel:
    name: str  # as the user gave it, and as reports have it
    source: str
    spec: ModelSpec
    fingerprint: str


def require_fitting_decode_model(name: str, full: ModelSpec) -> None:
    """Without its weights."""
    if full.recurrence:
        raise ShoalError("decode_model: it cannot take over from a model with recurrent layers")
    with _naming_the_setting():
        own = read_spec(name)
        for trait in _IN_COMMON:
            if (theirs := getattr(own, trait)) != (ours := getattr(full, trait)):
                raise ShoalError(
                    f"{name} has {trait} {theirs}, and the model has {ours}; "
                    "`shoal slim` makes one that fits"
                )


def open_decode_model(name: str, full: ModelSpec) -> DecodeModel:
    require_fitting_decode_model(name, full)
    with _naming_the_setting():
        own = open_checkpoint(name)
    return DecodeModel(name, own.source, own.spec, own.fingerprint)


@contextmanager
def _naming_the_setting() -> Iterator[None]:
    try:
        yield
    except ShoalError as error:
        raise ShoalError(f"decode_model: {error}") from error


def load_narrow(folder: Path, spec: ModelSpec, full: Model) -> Decoder:
    """On the full model's cache."""
    loader = ModelLoader(Weights(folder), spec, full.device)
    return Decoder(Model(loader, full.device.kernels.linear, full.cache), loader.head())
