"""Opens PEFT's LoRA adapters, and refuses by name any that would not compute as in PEFT."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.checkpoint import file_digest, read_json
from shoal.services.engine.weights.tensors import Weights
from shoal.services.infra.errors import ShoalError

MOST_ADAPTERS = 32  # a step with any adapter reads them all
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The settings that are read, or that do not change what a trained adapter computes. Any other must
# be unset, since it is of a variant such as DoRA.
_KNOWN_SETTINGS = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying",
    "eva_config", "exclude_modules", "inference_mode", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "peft_type",
    "peft_version", "qalora_group_size", "r", "rank_pattern", "revision", "runtime_config",
    "target_modules", "task_type", "use_rslora",
}  # fmt: skip
# The other initialisations, such as PiSSA, also change the base model's weights.
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "bias": (None, "none"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter on disk, which is known to fit the model."""

    name: str
    folder: Path
    fingerprint: str
    scales: Mapping[str, float]  # by the modules that it changes
    ranks: Mapping[str, int]

    def weights(self) -> Weights:
        return Weights(self.folder, [self.folder / _WEIGHTS])


def open_adapters(folders: Mapping[str, Path], spec: ModelSpec) -> tuple[Adapter, ...]:
    """Opens the adapters with these names. It raises ShoalError unless all fit the model."""
    if len(folders) > MOST_ADAPTERS:
        raise ShoalError(
            f"lora: {len(folders)} adapters are more than the limit of {MOST_ADAPTERS}"
        )
    if folders and (spec.recurrence or spec.gated_attention or spec.latent or spec.vision):
        raise ShoalError("lora: a model with recurrent layers, a latent cache or images takes none")
    adapters = []
    for name, folder in folders.items():
        try:
            adapters.append(_open(name, folder.expanduser().absolute(), spec))
        except ShoalError as error:
            raise ShoalError(f"lora {name}: {error}") from error
    return tuple(adapters)


def require_unchanged(adapters: Sequence[Adapter]) -> None:
    """Raises ShoalError unless this machine's files are those that were opened."""
    for adapter in adapters:
        if _fingerprint(adapter.folder) != adapter.fingerprint:
            raise ShoalError(f"lora {adapter.name}: {adapter.folder} is not what the gateway found")


def adapter_parameters(adapters: Sequence[Adapter], spec: ModelSpec) -> int:
    """Counts the adapters' weights as a worker of one rank holds them."""
    shapes, total = _module_shapes(spec), 0
    fused_outputs = dict.fromkeys("qkv", spec.heads * spec.head_dim + spec.kv_width)
    fused_outputs |= dict.fromkeys(("gate", "up"), 2 * spec.intermediate)
    for adapter in adapters:
        for module, rank in adapter.ranks.items():
            outputs, inputs = shapes[module]
            part = module.rpartition(".")[2].removesuffix("_proj")
            total += rank * (inputs + fused_outputs.get(part, outputs))
    return total


def _open(name: str, folder: Path, spec: ModelSpec) -> Adapter:
    fingerprint, config = _fingerprint(folder), read_json(folder / _CONFIG)
    for setting, supported in _SUPPORTED_VALUES.items():
        if config.get(setting) not in supported:
            raise ShoalError(f"{setting} of {config.get(setting)!r} is unsupported")
    for setting in sorted(config.keys() - _KNOWN_SETTINGS):
        if config[setting]:
            raise ShoalError(f"the setting {setting} is unsupported")
    weights, scales, ranks = Weights(folder, [folder / _WEIGHTS]), {}, {}
    for module, (outputs, inputs) in _module_shapes(spec).items():
        if f"{module}.lora_A.weight" not in weights:
            continue
        rank, alpha = _for_module(config, "r", module), _for_module(config, "lora_alpha", module)
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            tensor = f"{module}.lora_{half}.weight"
            if (found := weights.read_any(tensor).shape) != shape:
                raise ShoalError(
                    f"{tensor} has the shape {list(found)}, but the model needs {list(shape)}"
                )
            if not weights.read(tensor, *found).isfinite().all():
                raise ShoalError(f"{tensor} is not finite")
        ranks[module] = int(rank)
        scales[module] = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    if unread := weights.unread():
        raise ShoalError(
            f"{unread[0]} is not of a projection that can be adapted: those of attention, and "
            "those of an MLP without experts"
        )
    if not ranks:
        raise ShoalError(f"{folder / _WEIGHTS} holds no tensors")
    return Adapter(name, folder, fingerprint, scales, ranks)


def _module_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """Returns the outputs and inputs of every projection that an adapter may change."""
    hidden, inner = spec.hidden, spec.intermediate
    shapes: dict[str, tuple[int, int]] = {}
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    attention = {
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
    }
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    for index in range(spec.layers):
        layer = f"model.layers.{index}"
        shapes |= {f"{layer}.self_attn.{part}_proj": shape for part, shape in attention.items()}
        if not (spec.experts and index in spec.experts.layers):
            shapes |= {f"{layer}.mlp.{part}_proj": shape for part, shape in mlp.items()}
    return shapes


def _for_module(config: Mapping[str, Any], setting: str, module: str) -> float:
    """Returns a module's rank or alpha, which the first pattern that ends its name overrides."""
    patterns = config.get("rank_pattern" if setting == "r" else "alpha_pattern") or {}
    # In a vision-language checkpoint, a pattern may spell out the module's longer name.
    names = module, module.replace("model.", "model.language_model.", 1)
    try:
        matching = (
            value
            for pattern, value in patterns.items()
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names)
        )
        value = next(matching, config.get(setting, 8))
    except (re.error, AttributeError) as error:
        raise ShoalError(f"the patterns for {setting} are malformed: {error}") from error
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ShoalError(f"{setting} of {value!r} is not a positive number")
    number: float = value
    return number


def _fingerprint(folder: Path) -> str:
    paths = [folder / _CONFIG, folder / _WEIGHTS]
    for path in paths:
        if not path.is_file():
            raise ShoalError(f"{path} is missing")
    return hashlib.sha256("".join(map(file_digest, paths)).encode()).hexdigest()
