"""Reads how a checkpoint is quantised. A format that Shoal cannot run raises ValueError.

Only the weights' format matters. Activations and the cache are not rounded as the checkpoint
suggests, so their scales are left unread.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from shoal.services.engine.spec import WeightFormat

Settings = Mapping[str, Any]

# ModelOpt, AutoGPTQ and AutoAWQ may record a quantisation only in a file of their own.
FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_SECTIONS = {
    "quantization_config": None,
    "compression_config": "compressed-tensors",
    "quantization": "mlx",
}
_EXCLUSIONS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
# Matches a name or pattern for the text model's attention, or for a projection in it.
_ATTENTION = re.compile(r"(?!.*(vision|visual|mtp)).*_attn(.*_proj)?\W*")
_NVFP4 = WeightFormat("nvfp4", "fp4", 16)


def read_weight_format(config: Settings, files: Mapping[str, Settings]) -> WeightFormat | None:
    """Returns the format, given config.json and the contents of those `FILES` that exist."""
    sections = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    records = [(part.get(key), method) for part in sections for key, method in _SECTIONS.items()]
    records += [
        (content.get("quantization", content), FILES[name]) for name, content in files.items()
    ]
    for settings, implied_method in records:
        if not settings:
            continue
        if not isinstance(settings, dict):
            raise ValueError(f"quantisation {settings!r}")
        # Some releases of ModelOpt name themselves only as the library.
        method = settings.get("quant_method") or settings.get("quant_library") or implied_method
        if str(method).lower() not in _READERS:
            raise ValueError(f"quantisation {method!r}; Shoal runs {', '.join(_READERS)}")
        found = _READERS[str(method).lower()](settings)
        return replace(found, plain_attention=True) if _excludes_attention(settings) else found
    return None


def _excludes_attention(settings: Settings) -> bool:
    lists = (settings[key] for key in _EXCLUSIONS if isinstance(settings.get(key), list))
    return any(_ATTENTION.fullmatch(str(name)) for names in lists for name in names)


def _fp8(settings: Settings) -> WeightFormat:
    _require(settings, "FP8", "fmt", "e4m3")
    _require(settings, "FP8", "expert_dtype", "fp8")
    return _in_blocks(WeightFormat("scaled", "fp8"), settings.get("weight_block_size"))


def _modelopt(settings: Settings) -> WeightFormat:
    algorithm = settings.get("quant_algo")
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        _require(settings, "ModelOpt", "group_size", 16)
        return _NVFP4
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return WeightFormat("scaled", "fp8")
    raise ValueError(f"ModelOpt quant_algo of {algorithm!r}")


def _awq(settings: Settings) -> WeightFormat:
    for name in ("version", "format", "checkpoint_format"):
        _require(settings, "AWQ", name, "gemm")
    for name, value in (("bits", 4), ("w_bit", 4), ("zero_point", True)):
        _require(settings, "AWQ", name, value)
    _require(settings, "AWQ", "pack_dtype", "int32")
    size = _group_size(settings.get("group_size", settings.get("q_group_size", 128)))
    return WeightFormat("awq", "int4", size, has_zeros=True)


def _gptq(settings: Settings) -> WeightFormat:
    _require(settings, "GPTQ", "is_marlin_format", False)
    _require(settings, "GPTQ", "pack_dtype", "int32")
    _require(settings, "GPTQ", "rotation", None)
    # A rule that starts with "-:" only leaves modules unquantised, and the others change formats.
    rules = settings.get("dynamic") or {}
    if not isinstance(rules, dict) or not all(rule.startswith("-:") for rule in rules):
        raise ValueError("GPTQ setting dynamic, with a format for each module")
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2"):
        raise ValueError(f"GPTQ checkpoint_format of {layout!r}")
    element = _integers("GPTQ", settings.get("bits"))
    size = _group_size(settings.get("group_size", 128))
    version: Literal["gptq", "gptq_v2"] = "gptq" if layout == "gptq" else "gptq_v2"
    return WeightFormat(version, element, size, has_zeros=True)


def _compressed_tensors(settings: Settings) -> WeightFormat:
    for name in ("transform_config", "moe_sparsity_config"):
        if settings.get(name):
            raise ValueError(f"compressed-tensors {name}")
    sparsity = settings.get("sparsity_config")
    if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
        raise ValueError(f"compressed-tensors sparsity_config of {sparsity!r}")
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or not all(isinstance(one, dict) for one in groups.values()):
        raise ValueError(f"compressed-tensors config_groups of {groups!r}")
    formats = {
        _compressed_scheme(group.get("format") or settings.get("format"), group["weights"])
        for group in groups.values()
        if isinstance(group.get("weights"), dict)
    }
    if len(formats) != 1:
        raise ValueError(f"compressed-tensors config_groups, with {len(formats)} weight formats")
    return formats.pop()


def _compressed_scheme(packing: object, weights: Settings) -> WeightFormat:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    has_zeros, size = not weights.get("symmetric", True), _group_size(weights.get("group_size"))
    if packing == "nvfp4-pack-quantized" and (kind, bits, size, has_zeros) == (
        "float",
        4,
        16,
        False,
    ):
        return _NVFP4
    if packing == "pack-quantized" and kind == "int" and not weights.get("block_structure"):
        if has_zeros and weights.get("strategy") == "tensor":
            raise ValueError("compressed-tensors weights with one zero point for a whole tensor")
        return WeightFormat("packed", _integers(packing, bits), size, has_zeros=has_zeros)
    is_unpacked = packing in ("int-quantized", "float-quantized", "naive-quantized")
    if is_unpacked and kind in ("int", "float") and bits == 8 and not has_zeros:
        found = WeightFormat("scaled", "int8" if kind == "int" else "fp8", size)
        return _in_blocks(found, weights.get("block_structure"))
    symmetry = "asymmetric " if has_zeros else ""
    raise ValueError(f"compressed-tensors format {packing!r}, with {symmetry}{kind}{bits} weights")


def _integers(method: object, bits: object) -> Literal["int4", "int8"]:
    if bits not in (4, 8):
        raise ValueError(f"{method} weights of {bits!r} bits; Shoal runs 4 and 8")
    return "int4" if bits == 4 else "int8"


def _group_size(size: object) -> int | None:
    if size is None or size == -1:
        return None
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"quantisation group_size of {size!r}")
    return size


def _in_blocks(found: WeightFormat, block: object) -> WeightFormat:
    if block is None:
        return found
    if not (
        isinstance(block, list) and [type(size) is int and size > 0 for size in block] == [1, 1]
    ):
        raise ValueError(f"quantisation block size of {block!r}")
    return replace(found, block_outputs=block[0], group_size=block[1])


def _require(settings: Settings, method: str, name: str, supported: object) -> None:
    """Raises ValueError unless a setting is absent or has the one supported value."""
    value = settings.get(name)
    if (value.lower() if isinstance(value, str) else value) not in (None, supported):
        raise ValueError(f"{method} {name} of {value!r}")


_READERS: dict[str, Callable[[Settings], WeightFormat]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: WeightFormat("mxfp4", "fp4", 32, plain_attention=True),
}
