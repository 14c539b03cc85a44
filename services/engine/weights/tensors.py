"""Reads a checkpoint's tensors by name, from one safetensors file or several."""

import re
from pathlib import Path

from torch import Tensor

from shoal.services.engine.weights.checkpoint import weight_files
from shoal.services.infra.errors import ShoalError

_DERIVED = "rotary_emb.inv_freq"  # which older checkpoints store
# Other names for the tensors that the loaders ask for.
_ALIASES = {
    re.compile(pattern): name
    for pattern, name in {
        r"^model\.(language|text)_model\.": "model.",  # in vision-language models
        r"^language_model\.": "",
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.mlp\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
        r"\.mlp\.output_linear\.weight$": ".mlp.experts.down_proj",
        r"\.mlp\.router\.(layer\.)?": ".mlp.gate.",
        r"\.shared_experts\.": ".shared_expert.",
    }.items()
}


class Weights:
    """A checkpoint's tensors. It checks their shapes, and notes which have been read."""

    def __init__(self, folder: Path) -> None:
        from safetensors import SafetensorError, safe_open  # the engine itself needs only torch

        self._folder = folder
        self._files: dict[str, tuple[Path, str]] = {}  # with the name in that file
        self._used: set[str] = set()
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
            except SafetensorError as error:
                raise ShoalError(f"{path} is damaged: {error}") from error
            self._files |= {_usual_name(name): (path, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor in its stored dtype. It maps the file, so copy whatever is to be kept.

        The file is opened for each tensor so that its mapping goes when the tensor does.
        """
        from safetensors import safe_open

        if name not in self._files:
            raise ShoalError(f"the weights in {self._folder} lack {name}")
        path, stored_as = self._files[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(stored_as)
        if tensor.itemsize == 1 or not tensor.is_floating_point():
            raise ShoalError(
                f"{name} in {self._folder} is quantised ({tensor.dtype}), which is unsupported; "
                "use the original weights"
            )
        if tensor.shape != shape:
            raise ShoalError(
                f"{name} in {self._folder} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        self._used.add(name)
        return tensor

    def require_all_read(self, prefix: str) -> None:
        """Raises ShoalError for an unread tensor: it is of a feature that the engine lacks."""
        for name in self._files:
            if name.startswith(prefix) and name not in self._used and not name.endswith(_DERIVED):
                raise ShoalError(
                    f"the weights in {self._folder} hold {name}, which is no part of the "
                    "architecture that config.json names"
                )


def _usual_name(name: str) -> str:
    for pattern, replacement in _ALIASES.items():
        name = pattern.sub(replacement, name)
    return name
