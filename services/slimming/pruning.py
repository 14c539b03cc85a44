"""Makes a narrow copy of a `transformers` model. Depth and heads stay, so the cache fits both."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.services.engine.spec import ModelSpec

_NORMS = ("input_layernorm", "post_attention_layernorm", "model.norm")
_WRITE_HIDDEN = ("o_proj", "down_proj")  # the other matrices read it
_ALIGNMENT = 8


def narrow_widths(spec: ModelSpec, share: float) -> tuple[int, int]:
    """Returns the hidden and MLP widths. `transformers` needs the heads to divide the former."""

    def near(width: int, step: int) -> int:
        return min(max(round(share * width / step), 1) * step, width)

    hidden_step = math.lcm(spec.heads, _ALIGNMENT)
    return near(spec.hidden, hidden_step), near(spec.intermediate, 2 * _ALIGNMENT)


def blank_copy(full: Any, spec: ModelSpec, share: float) -> Any:
    """Returns a randomly initialised model of the narrow shape, in float32."""
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(full.config)
    config.head_dim = spec.head_dim
    config.hidden_size, config.intermediate_size = narrow_widths(spec, share)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(full.device)


@torch.no_grad()
def inherit(narrow: Any, full: Any, batches: Iterable[Tensor]) -> None:
    """Fills the narrow model with the full one's channels that matter most on these tokens."""
    energies = _input_energies(full, batches)
    norms = {name: energy for name, energy in energies.items() if name.endswith(_NORMS)}
    uses = [norms[name] * full.get_submodule(name).weight.float() ** 2 for name in norms]
    hidden = _top_channels(
        torch.stack([use / use.sum() for use in uses]).sqrt().sum(0), narrow.config.hidden_size
    )
    inner = {}
    for name in energies.keys() - norms.keys():
        effects = energies[name] * full.get_submodule(name).weight.float().square().sum(0)
        inner[name.rpartition(".")[0]] = _top_channels(effects, narrow.config.intermediate_size)

    for name, parameter in narrow.named_parameters():
        module = name.rpartition(".")[0]
        value, units = full.get_parameter(name).float(), inner.get(module.rpartition(".")[0])
        if module in norms:  # it now divides by the size of the kept channels alone
            value = value[hidden] * (norms[module][hidden].mean() / norms[module].mean()).sqrt()
        elif module.endswith(_WRITE_HIDDEN):
            value = _select(value, hidden, units)
        elif value.dim() == 2 or units is not None:
            value = _select(value, units, hidden)
        parameter.copy_(value)


def _input_energies(full: Any, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Returns each channel's share of the squared inputs to each norm and down projection."""
    totals: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=full.device))

    def note(name: str, _: object, inputs: tuple[Tensor]) -> None:
        squares = inputs[0].float().square().flatten(0, 1)
        totals[name] = totals[name] + (squares / squares.sum(1, keepdim=True).add(1e-20)).sum(0)

    hooks = [
        module.register_forward_pre_hook(partial(note, name))
        for name, module in full.named_modules()
        if name.endswith((*_NORMS, "down_proj"))
    ]
    for tokens in batches:
        full.model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return dict(totals)


def _top_channels(scores: Tensor, count: int) -> Tensor:
    return scores.topk(count).indices.sort().values


def _select(value: Tensor, outputs: Tensor | None, inputs: Tensor | None) -> Tensor:
    """Selects outputs and inputs of a weight or a bias. None keeps all."""
    value = value if outputs is None else value[outputs]
    return value if inputs is None or value.dim() == 1 else value[:, inputs]
