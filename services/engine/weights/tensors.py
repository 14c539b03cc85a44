"""Reads a checkpoint's tensors by name, from one safetensors file or several."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shoal.services.engine.weights.checkpoint import weight_files
from shoal.services.infra.errors import ShoalError

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

# Tensors that follow from the configuration, or that scale quantised activations or a cache.
_UNNEEDED = re.compile(
    r"\.(rotary_emb\.inv_freq|weight_shape|input_(global_scale|scale|scale_ub|zero_point)"
    r"|(q|k|v|kv|activation)_scale)$"
)
# Other names for the tensors that the loaders ask for.
_ALIASES = {
    re.compile(pattern): name
    for pattern, name in {
        r"^base_model\.model\.": "",  # in adapters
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

    def __init__(self, folder: Path, files: Sequence[Path] = ()) -> None:
        """Opens a model's weights, or else these files of the folder."""
        from safetensors import SafetensorError, safe_open  # the engine itself needs only torch

        self._folder = folder
        self._files: dict[str, tuple[Path, str]] = {}  # with the name in that file
        self._used: set[str] = set()
        for path in files or weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
            except SafetensorError as error:
                raise ShoalError(f"{path} is damaged: {error}") from error
            self._files |= {_usual_name(name): (path, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        """Returns an unquantised tensor in its stored dtype, which must have this shape."""
        return self.read_stored(name, FLOATS, shape)

    def read_stored(
        self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]
    ) -> Tensor:
        """Returns a tensor that must have one of these dtypes and shapes."""
        tensor = self.read_any(name)
        if tensor.dtype not in dtypes:
            raise ShoalError(
                f"{name} in {self._folder} has the type {tensor.dtype}, so it is quantised in a "
                "way that Shoal does not run, or that config.json does not describe"
            )
        if tensor.shape not in shapes:
            raise ShoalError(
                f"{name} in {self._folder} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shapes[0])}"
            )
        return tensor

    def read_any(self, name: str) -> Tensor:
        """Returns a tensor as it is stored. It maps the file, so copy whatever is to be kept.

        The file is opened for each tensor so that its mapping goes when the tensor does.
        """
        from safetensors import safe_open

        if name not in self._files:
            raise ShoalError(f"the weights in {self._folder} lack {name}")
        path, stored_as = self._files[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(stored_as)
        self._used.add(name)
        return tensor

    def unread(self, prefix: str = "") -> list[str]:
        """Returns the tensors under this prefix that have not been read, and that would matter."""
        names = (name for name in self._files if name.startswith(prefix) and name not in self._used)
        return [name for name in names if not _UNNEEDED.search(name)]

    def require_all_read(self, prefix: str) -> None:
        """Raises ShoalError for an unread tensor: it is of a feature that the engine lacks."""
        if unread := self.unread(prefix):
            raise ShoalError(
                f"the weights in {self._folder} hold {unread[0]}, which is no part of the "
                "architecture that config.json names"
            )


def _usual_name(name: str) -> str:
    for pattern, replacement in _ALIASES.items():
        name = pattern.sub(replacement, name)
    return name
