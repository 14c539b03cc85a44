"""Writes quantised copies of a checkpoint.

A format is its `quantization_config` and a writer. That takes a weight, and returns the tensors to
store and the weight that they stand for. compressed-tensors does its own writing and reading.
"""

import json
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file


def save_quantised(source, folder, config, write, skipped=("NOTHING",)):
    """Returns the folders of a quantised copy, and of an unquantised one with the same values."""
    stored, plain = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        stored[name] = plain[name] = tensor.clone()
        is_projection = tensor.dim() > 1 and "_proj" in name and not name.endswith("bias")
        if is_projection and not any(part in name for part in skipped):
            tensors, plain[name] = write(stored.pop(name))
            module = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
            stored |= {module + part: value for part, value in tensors.items()}
    for name, tensors in (("quantised", stored), ("plain", plain)):
        shutil.copytree(source, folder / name)
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(contiguous, folder / name / "model.safetensors", {"format": "pt"})
    path = folder / "quantised" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return folder / "quantised", folder / "plain"


def compressed_tensors(preset, packing, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    compressor = BaseCompressor.get_value_from_registry(packing)

    def write(weight):
        block = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        peaks = partial(torch.max_pool2d, kernel_size=block, ceil_mode=True)
        low, high = -peaks(-weight[None])[0], peaks(weight[None])[0]
        if arguments.strategy == "tensor":
            low, high = low.min(), high.max()
        state = {"weight": weight, "input_scale": torch.ones(1)}
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scale, zero = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
        state = compressor.compress(
            state | {"weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        if packing == "nvfp4-pack-quantized":  # which the library would round to bfloat16
            unit = state | {"weight_scale": scale * 0 + 1, "weight_global_scale": torch.ones(1)}
            values = compressor.decompress(unit, scheme)["weight"].float()
            return state, values * scale.repeat_interleave(16, 1) / state["weight_global_scale"]
        return state, compressor.decompress(state, scheme)["weight"].float()

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=packing)
    return config.model_dump(mode="json"), write


def renamed(config, source, **names):
    """Returns a format that stores another's tensors under other names."""

    def write(weight):
        tensors, plain = source[1](weight)
        if "weight_global_scale" in names:  # ModelOpt stores the reciprocal
            tensors["weight_global_scale"] = 1 / tensors["weight_global_scale"][0]
        return {names.get(name, name): tensor for name, tensor in tensors.items()}, plain

    return config, write


def _in_groups(weight, bits, groups):
    """Returns codes [inputs, outputs], scales and zero points [groups, outputs], and the values."""
    by_group = weight.T[groups.argsort(stable=True)].unflatten(0, (int(groups.max()) + 1, -1))
    scales = ((by_group.amax(1) - by_group.amin(1)) / (2**bits - 1)).half()
    zeros = (-by_group.amin(1) / scales).round().clamp(1, 2**bits - 1)
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, ((codes - zeros[groups]) * scales[groups]).T


def _words(codes, bits, order=None):
    """Packs the last axis into int32, with the codes of a word taken in this order."""
    by_word = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (by_word << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def awq(group_size=32):
    def write(weight):
        groups = torch.arange(weight.shape[1]) // group_size
        codes, scales, zeros, plain = _in_groups(weight, 4, groups)
        qweight, qzeros = (_words(x, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, plain

    config = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
    return config | {"group_size": group_size}, write


def gptq(bits=4, group_size=32, desc_act=False, checkpoint_format="gptq"):
    def write(weight):
        inputs, seeded = weight.shape[1], torch.Generator().manual_seed(0)
        order = torch.randperm(inputs, generator=seeded) if desc_act else torch.arange(inputs)
        groups = order // (inputs if group_size == -1 else group_size)
        codes, scales, zeros, plain = _in_groups(weight, bits, groups)
        qzeros = _words(zeros - (1 if checkpoint_format == "gptq" else 0), bits)
        tensors = {"qweight": _words(codes.T, bits).T, "qzeros": qzeros, "scales": scales}
        return tensors | {"g_idx": groups.int()}, plain

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act}
    return config | {"checkpoint_format": checkpoint_format}, write


def mxfp4():
    """Draws gpt-oss's experts at random, and has `transformers` say what they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def write(stacked):
        experts, inputs, outputs = stacked.shape
        draw = partial(torch.randint, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        blocks = draw(256, (experts, outputs, inputs // 32, 16))
        scales = draw(121, 125, blocks.shape[:3])
        plain = convert_moe_packed_tensors(blocks, scales).float()
        return {"blocks": blocks, "scales": scales}, plain

    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, write


def _fp8(preset, **changes):
    return compressed_tensors(preset, "float-quantized", **changes)


def _integers(preset, **changes):
    return compressed_tensors(preset, "pack-quantized", **changes)


def _nvfp4():
    return compressed_tensors("NVFP4", "nvfp4-pack-quantized")


FORMATS = {
    "fp8 by tensor": lambda: renamed({"quant_method": "fp8"}, _fp8("FP8")),
    "fp8 by block": lambda: renamed(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]},
        _fp8("FP8_BLOCK", block_structure=[32, 32]),
        weight_scale="weight_scale_inv",
    ),
    "compressed fp8 by channel": partial(_fp8, "FP8_DYNAMIC"),
    "compressed fp8 in blocks that overhang": partial(_fp8, "FP8_BLOCK", block_structure=[64, 64]),
    "compressed w8a8": partial(compressed_tensors, "W8A8", "int-quantized"),
    "compressed w4a16": partial(_integers, "W4A16", group_size=32),
    "compressed w4a16 with zero points": partial(_integers, "W4A16_ASYM", group_size=32),
    "compressed w8a16": partial(_integers, "W8A16", group_size=32),
    "compressed nvfp4": _nvfp4,
    "modelopt nvfp4": lambda: renamed(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        _nvfp4(),
        weight_packed="weight",
        weight_global_scale="weight_scale_2",
    ),
    "modelopt fp8": lambda: renamed({"quant_method": "modelopt", "quant_algo": "FP8"}, _fp8("FP8")),
    "awq": awq,
    "gptq": gptq,
    "gptq v2, 8 bits by channel": partial(gptq, 8, -1, checkpoint_format="gptq_v2"),
    "gptq in activation order": partial(gptq, desc_act=True),
}
