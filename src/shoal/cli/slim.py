"""Make a narrow copy of a model, to decode behind the full model's prefill."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from shoal.cli import flags
from shoal.cli.progress import stage
from shoal.cli.table import table
from shoal.services.infra.files import read_texts


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="by default the model's name with -slim, here"
    )
    flags.add_files(parser, "--text", "text like your traffic; by default the model writes its own")
    parser.add_argument(
        "--width", type=flags.share, default=0.55, metavar="SHARE",
        help="of the hidden and MLP channels to keep (default: 0.55)",
    )  # fmt: skip
    parser.add_argument(
        "--steps", type=flags.positive, default=600, metavar="N", help="of training (default: 600)"
    )
    flags.add_settings(parser, ["device", "dtype"])


def run(arguments: Namespace) -> None:
    settings = flags.settings_from(arguments)
    text = read_texts(arguments.text) if arguments.text else None

    from transformers.utils import logging

    from shoal.services.engine.hardware.device import open_device
    from shoal.services.engine.weights.checkpoint import open_checkpoint
    from shoal.services.slimming.slimming import SlimmingRequest, slim

    logging.disable_progress_bar()
    model = open_checkpoint(settings.model)
    folder = arguments.out or Path(f"{Path(model.source).resolve().name}-slim")
    request = SlimmingRequest(arguments.width, arguments.steps, text)
    device = open_device(settings.device, settings.dtype)
    narrow, measured = slim(model, device, request, folder, stage)

    pairings = {
        "full, full": measured.full,
        "full, narrow": measured.overfill,
        "narrow, narrow": measured.alone,
    }
    rows = [
        [name, f"{quality.kl:.3f}", f"{quality.top_1:.0%}", f"{quality.perplexity:.1f}"]
        for name, quality in pairings.items()
    ]
    print(table(["prefill, decode", "KL", "top-1", "perplexity"], rows))
    share = narrow.spec.layer_parameters / model.spec.layer_parameters
    print(
        f"Its layers have {share:.0%} of the weights. One stream decodes {measured.speed_up:.2f} "
        f"times as fast ({min(measured.speed_ups):.2f} to {max(measured.speed_ups):.2f})."
    )
    print(f"Wrote {folder}, for `shoal serve --decode-model`")
