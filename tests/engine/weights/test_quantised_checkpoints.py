"""Quantised checkpoints are refused, wherever their makers record the quantisation."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.services.engine.weights import hub
from shoal.services.engine.weights.checkpoint import open_checkpoint, read_spec
from shoal.services.infra.errors import ShoalError
from support.models import load_engine

MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "model")


@pytest.mark.parametrize(
    "name", ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
)
def test_a_quantisers_own_file_is_noticed_before_the_weights_are_read(folder, name):
    (folder / name).write_text(json.dumps(MODELOPT))
    (folder / "model.safetensors").unlink()
    with pytest.raises(ShoalError, match="has quantised weights"):
        open_checkpoint(str(folder))


def test_that_file_is_among_the_small_ones_that_are_downloaded_first(folder, tmp_path, monkeypatch):
    (folder / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    (fetched := tmp_path / "fetched").mkdir()

    def fetch(name, patterns):
        for path in {path for pattern in patterns for path in folder.glob(pattern)}:
            shutil.copy(path, fetched)
        return fetched

    monkeypatch.setattr(hub, "fetch", fetch)
    with pytest.raises(ShoalError, match="has quantised weights"):
        open_checkpoint("someone/tiny-fp8")
    assert not (fetched / "model.safetensors").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"compression_config": {"format": "float-quantized"}},
        {"quantization": {"bits": 4}},
        {"text_config": {"quantization_config": {"quant_method": "fp8"}}},
    ],
)
def test_every_place_for_it_in_the_configuration_is_read(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ShoalError, match="has quantised weights"):
        read_spec(str(folder))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.int32])
def test_a_quantised_tensor_that_nothing_declares_is_not_taken_at_face_value(folder, dtype):
    path, name = folder / "model.safetensors", "model.layers.0.mlp.down_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: tensors[name].to(dtype)}, path)
    with pytest.raises(ShoalError, match=rf"{name} .* is quantised"):
        load_engine(open_checkpoint(str(folder)))
