import random
import shutil
from contextlib import contextmanager
from itertools import islice

import pytest
import torch

from shoal.cli.main import main
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.overfill import open_decode_model
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.evaluation import filler
from shoal.services.slimming import pruning, training
from shoal.services.slimming.slimming import SlimmingRequest, slim
from support.images import save_tiny_vision_model
from support.models import FAMILIES, TOKENS, Oracle, save_tiny_model, silently

TEXT = " ".join(islice(filler.sentences(random.Random(0)), 400))


@pytest.fixture(autouse=True)
def short_sequences(monkeypatch):
    monkeypatch.setattr(training, "SEQUENCE_TOKENS", 48)
    monkeypatch.setattr(training, "_PROMPT_TOKENS", (16, 32))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_pruning_loses_nothing_where_half_the_channels_are_idle(name, checkpoint, tmp_path):
    changes = FAMILIES.get(name, {"mlp_bias": True, "tie_word_embeddings": False})
    folder = save_tiny_model(tmp_path, checkpoint, vocab_size=500, rms_norm_eps=1e-12, **changes)
    full, tokens = Oracle(folder).model, torch.tensor([TOKENS[:60]]) % 500
    for key, parameter in full.named_parameters():
        if "embed_tokens" in key:
            parameter.data[:, ::2] = 0
        if any(part in key for part in ("o_proj", "down_proj", "up_proj")):
            parameter.data[::2] = 0
    narrow = pruning.blank_copy(full, open_checkpoint(str(folder)).spec, 0.5)
    pruning.inherit(narrow, full, [tokens])
    assert (narrow.config.hidden_size, narrow.config.intermediate_size) == (32, 48)
    torch.testing.assert_close(narrow(tokens).logits, full(tokens).logits, atol=1e-3, rtol=1e-3)


def test_training_helps_and_a_resumed_run_ends_as_an_unbroken_one(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_SAVE_EVERY_S", 0)
    device, order, told = open_device(dtype="float32"), SlimmingRequest(0.55, 6, TEXT), []

    @contextmanager
    def interrupted(title, total):
        def advance(amount):
            told.append(amount)
            if len(told) == 4:
                raise KeyboardInterrupt

        yield advance

    with pytest.raises(KeyboardInterrupt):
        slim(tiny, device, order, tmp_path / "resumed", interrupted)
    resumed, _ = slim(tiny, device, order, tmp_path / "resumed", interrupted)
    assert told == [0, 1, 1, 1, 3, 1, 1, 1]
    assert not (resumed.folder / "unfinished").exists()
    unbroken, trained = slim(tiny, device, order, tmp_path / "unbroken", silently)
    assert resumed.fingerprint == unbroken.fingerprint
    _, untrained = slim(
        tiny, device, SlimmingRequest(0.55, 0, TEXT), tmp_path / "untrained", silently
    )
    assert trained.full.kl == 0 < trained.overfill.kl < untrained.overfill.kl
    assert trained.alone != trained.overfill


def test_the_command_writes_a_model_that_can_decode_for_a_windowed_one(tiny_of, tmp_path, capsys):
    model, text = tiny_of("mistral"), tmp_path / "text.txt"
    text.write_text(TEXT, "utf-16")
    flags = f"--text={text}", "--steps=1", f"--out={tmp_path / 'slim'}", "--dtype=bfloat16"
    assert main(["slim", model.name, *flags]) == 0
    assert "Its layers have 35% of the weights" in capsys.readouterr().out
    assert open_decode_model(str(tmp_path / "slim"), model.spec).spec.hidden == 32


def test_what_cannot_be_done_is_refused_and_nothing_is_overwritten(tiny, tiny_of, tmp_path, capsys):
    (short := tmp_path / "short.txt").write_text("Too little.")
    (seeing := tmp_path / "seeing").mkdir()
    taken, new = shutil.copytree(tiny.folder, tmp_path / "taken"), f"--out={tmp_path / 'new'}"
    for arguments, cause in (
        ([tiny_of("qwen3_moe").name, new], "is a mixture of experts"),
        ([tiny_of("qwen3_5").name, new], "is a hybrid"),
        ([str(save_tiny_vision_model(seeing)), new], "reads images"),
        ([tiny.name, new, "--width=1"], "would remove nothing"),
        ([tiny.name, new, f"--text={short}"], "it has 4 tokens"),
        ([str(taken), f"--out={taken}"], "is not empty"),
    ):
        assert main(["slim", *arguments]) == 1
        assert cause in capsys.readouterr().err
    assert open_checkpoint(str(taken)).fingerprint == tiny.fingerprint
