"""Makes a narrow checkpoint for OverFill: prunes, distils, saves and measures."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shoal.services.calibration import corpus
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.hardware.memory import require_memory
from shoal.services.engine.tokenizer import Tokenizer, tokenizer_files
from shoal.services.engine.weights.checkpoint import Checkpoint, open_checkpoint
from shoal.services.evaluation.local_engine import load_decoder
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import read_text, require_writable, write_atomically
from shoal.services.infra.stages import Stage
from shoal.services.slimming import measuring, pruning
from shoal.services.slimming.training import BATCH, SEQUENCE_TOKENS, Distillation, batch_for

MIN_TOKENS = 4096
_UNFINISHED = "unfinished"
_MAX_GENERATED_TOKENS = 2**16
_RANKING_BATCHES = 8
_MAX_HELD_OUT = 16  # texts, and at most a tenth of the tokens
_TRAINING_BYTES = 32  # for a weight: itself, its gradient, Adam's two, and copies while saving


@dataclass(frozen=True)
class SlimmingRequest:
    """The options of `shoal slim`."""

    width: float  # the share of the hidden and MLP channels to keep
    steps: int
    text: str | None = None  # without it, the model writes its own


def slim(
    model: Checkpoint, device: Device, request: SlimmingRequest, folder: Path, stage: Stage
) -> tuple[Checkpoint, measuring.Comparison]:
    """Writes a narrow checkpoint to `folder`, and compares it with the full model.

    Unfinished work is kept inside `folder`, and the same request resumes it.
    """
    _require_possible(model, device, request, folder)
    task = repr((model.fingerprint, device.dtype, request)).encode()
    scratch = folder / _UNFINISHED / hashlib.sha256(task).hexdigest()[:16]
    threads, tokenizer = torch.get_num_threads(), Tokenizer(model.folder)
    text = request.text
    if text is None:
        device.kernels.use_threads(threads, 0)
        text = _generate_text(model, device, tokenizer, request, scratch / "text.txt", stage)
    training, held_out = _hold_out(tokenizer.encode(text, whole=False))

    torch.set_num_threads(threads)
    narrow = _train(model, device, request, training, scratch / "training.safetensors", stage)
    _save(narrow, model, folder, scratch)
    del narrow
    device.kernels.use_threads(threads, 0)
    saved = open_checkpoint(str(folder.absolute()))
    return saved, measuring.compare(model, saved, device, held_out)


def _require_possible(
    model: Checkpoint, device: Device, request: SlimmingRequest, folder: Path
) -> None:
    spec = model.spec
    if spec.experts:
        raise ShoalError(f"{model.name} is a mixture of experts, which cannot be made narrower")
    if spec.recurrence:
        raise ShoalError(f"{model.name} is a hybrid, which cannot be made narrower")
    if spec.weight_format:
        raise ShoalError(f"{model.name} is quantised, so it cannot be trained; use the original")
    if spec.post_norms or spec.latent:
        raise ShoalError(f"{model.name} has norms inside its layers, so it cannot be made narrower")
    if spec.vision:
        raise ShoalError(f"{model.name} reads images, so it cannot be made narrower")
    if spec.context < SEQUENCE_TOKENS:
        raise ShoalError(f"a context of {spec.context} tokens is too short to train in")
    if device.dtype == torch.float16:
        raise ShoalError("dtype: training needs bfloat16 or float32")
    if pruning.narrow_widths(spec, request.width) == (spec.hidden, spec.intermediate):
        raise ShoalError(f"--width: {request.width:g} would remove nothing")
    require_writable(folder)
    was_interrupted = (folder / _UNFINISHED).is_dir() and not (folder / "config.json").exists()
    if any(folder.iterdir()) and not was_interrupted:
        raise ShoalError(f"{folder} is not empty; choose another --out")
    weights = spec.layer_parameters + (2 - spec.tied_embeddings) * spec.vocabulary * spec.hidden
    needed = int(weights * (device.dtype.itemsize + request.width * _TRAINING_BYTES))
    require_memory("training", needed, device.place.type, "use a lower --width or a smaller model")


def _generate_text(
    model: Checkpoint,
    device: Device,
    tokenizer: Tokenizer,
    request: SlimmingRequest,
    path: Path,
    stage: Stage,
) -> str:
    if not path.exists():
        wanted = max(request.steps * BATCH * SEQUENCE_TOKENS, 2 * MIN_TOKENS)
        tokens = min(wanted, _MAX_GENERATED_TOKENS)
        _, decoder = load_decoder(model, device, corpus.cache_tokens(tokens))
        with stage("Writing training text", tokens) as advance:
            text = corpus.write_text(decoder, tokenizer, tokens, advance)
        write_atomically(path, text.replace("\0", "").encode())
    return read_text(path)


def _hold_out(tokens: list[int]) -> tuple[list[int], list[list[int]]]:
    """Splits tokens into those to train on, and held-out texts from the end."""
    if len(tokens) < MIN_TOKENS:
        raise ShoalError(
            f"text: it has {len(tokens)} tokens, and training needs at least {MIN_TOKENS}"
        )
    size = measuring.PROMPT_TOKENS + measuring.ANSWER_TOKENS
    end = len(tokens) - size * min(len(tokens) // (10 * size), _MAX_HELD_OUT)
    return tokens[:end], [tokens[at : at + size] for at in range(end, len(tokens), size)]


def _train(
    model: Checkpoint,
    device: Device,
    request: SlimmingRequest,
    tokens: list[int],
    saved: Path,
    stage: Stage,
) -> Any:
    from transformers import AutoModelForCausalLM

    full: Any = AutoModelForCausalLM.from_pretrained(model.folder, dtype=device.dtype)
    full, text = full.to(device.place), torch.tensor(tokens, device=device.place)
    narrow = pruning.blank_copy(full, model.spec, request.width).eval()
    training = Distillation(narrow, full, text, request.steps, saved)
    if not training.resume():
        pruning.inherit(narrow, full, (batch_for(text, seed) for seed in range(_RANKING_BATCHES)))
    with stage("Training", request.steps) as advance:
        training.run(advance)
    return narrow


def _save(narrow: Any, model: Checkpoint, folder: Path, scratch: Path) -> None:
    """Writes the checkpoint. config.json comes last, so a folder that has one is complete."""
    staged = scratch / "model"
    try:
        narrow.to(torch.bfloat16).save_pretrained(staged)
        for name, data in tokenizer_files(model.folder).items():
            if name != "config.json":
                (staged / name).write_bytes(data)
        if (defaults := model.folder / "generation_config.json").exists():
            shutil.copyfile(defaults, staged / defaults.name)
        for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
            path.replace(folder / path.name)
        shutil.rmtree(folder / _UNFINISHED)
    except OSError as error:
        raise ShoalError(f"cannot write in {folder}: {error.strerror}") from error
