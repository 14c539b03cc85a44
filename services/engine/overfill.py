"""OverFill: a narrower model decodes from the KV cache that the full model has prefilled."""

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

_MUST_MATCH = (
    "layers", "heads", "kv_heads", "head_dim", "vocabulary", "context", "rope_theta",
    "rope_scaling", "window", "recurrence", "unrotated_dim", "layer_attention", "latent",
)  # fmt: skip


@dataclass(frozen=True)
class DecodeModel:
    """The narrow model that the `decode_model` setting names."""

    name: str  # as the user gave it, and as reports have it
    source: str
    spec: ModelSpec
    fingerprint: str


def require_fitting_decode_model(name: str, full: ModelSpec) -> None:
    """Raises ShoalError unless the model can use the full one's cache. It downloads no weights."""
    if full.recurrence:
        raise ShoalError("decode_model: it cannot take over from a model with recurrent layers")
    with _errors_under_setting():
        narrow = read_spec(name)
        for trait in _MUST_MATCH:
            if (found := getattr(narrow, trait)) != (expected := getattr(full, trait)):
                raise ShoalError(
                    f"{name} has {trait} {found}, and the model has {expected}; "
                    "`shoal slim` makes one that fits"
                )


def open_decode_model(name: str, full: ModelSpec) -> DecodeModel:
    require_fitting_decode_model(name, full)
    with _errors_under_setting():
        narrow = open_checkpoint(name)
    return DecodeModel(name, narrow.source, narrow.spec, narrow.fingerprint)


@contextmanager
def _errors_under_setting() -> Iterator[None]:
    try:
        yield
    except ShoalError as error:
        raise ShoalError(f"decode_model: {error}") from error


def load_narrow(folder: Path, spec: ModelSpec, full: Model) -> Decoder:
    """Loads the narrow model on the full model's device and cache."""
    loader = ModelLoader(Weights(folder), spec, full.device)
    return Decoder(Model(loader, full.device.kernels.linear, full.cache), loader.head())
