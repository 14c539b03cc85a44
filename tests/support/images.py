"""A tiny model that reads images, and files to show it."""

import json
import shutil
from io import BytesIO

import av
import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from shoal.services.engine.tokenizer import TOKENIZER_FILES
from shoal.services.engine.weights import hub

VISION_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SIDE, TILE_TOKENS = 64, 16


def save_tiny_vision_model(folder):
    """With the real model's tokenizer."""
    patterns = [*TOKENIZER_FILES, "preprocessor_config.json"]
    real = hub.cached(VISION_MODEL)
    real = real if real and (real / hub.LAST).exists() else hub.fetch(VISION_MODEL, patterns)
    for path in (path for pattern in patterns for path in real.glob(pattern)):
        shutil.copy(path, folder)
    config = AutoConfig.from_pretrained(real).to_dict()
    layers = {"num_attention_heads": 4, "intermediate_size": 96, "initializer_range": 0.2}
    config["text_config"] |= layers | {"hidden_size": 64, "num_hidden_layers": 4, "head_dim": 16}
    config["text_config"] |= {"num_key_value_heads": 2, "max_position_embeddings": 2048}
    config["vision_config"] |= layers | {"hidden_size": 32, "num_hidden_layers": 1}
    config["vision_config"] |= {"image_size": SIDE, "patch_size": 8}
    torch.manual_seed(0)
    config = AutoConfig.for_model(**config | {"scale_factor": 2, "pad_token_id": 2})
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    path = folder / "preprocessor_config.json"
    sizes = {"size": {"longest_edge": 3 * SIDE}, "max_image_size": {"longest_edge": SIDE}}
    path.write_text(json.dumps(json.loads(path.read_text()) | sizes))
    return folder


def noise(width, height, seed=0):
    levels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(levels)


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def filmed(frames, rate=1, container="mp4", codec="mpeg4", turn=None):
    with av.open(file := BytesIO(), "w", format=container) as out:
        stream = out.add_stream(codec, rate)
        stream.width, stream.height = frames[0].size
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for frame in frames:
            out.mux(stream.encode(av.VideoFrame.from_image(frame)))
        out.mux(stream.encode())
    return file.getvalue()
