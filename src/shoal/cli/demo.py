"""Start a small service, and have each recipe write an email from details buried in its prompt."""

import random
import sys
from argparse import ArgumentParser, Namespace

from shoal.cli import flags
from shoal.cli.table import table

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 4600  # a much shorter prompt is not worth filling
_BURIED = "Ms Okafor's table is booked for 14 March at 7:45 pm, under the reference KX-83396."
# It names none of the details, so only the answer itself can show which rows it needs.
_REQUEST = "Write the confirmation email."
_BEGUN = "Hello, your table is booked for"  # or so small a model writes of other things
_ANSWER_TOKENS = 26
_ROOM_TOKENS = 160  # for all of the above, and the chat template
_HEADER = "recipe", "first token", "whole answer", "filled", "repaired at prefill", "in decode"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=_MODEL, metavar="MODEL", help=f"default: {_MODEL}"
    )


def run(arguments: Namespace) -> None:
    from shoal import admin
    from shoal.loadtest.service import cold_request, running_service

    settings = flags.settings_from(arguments, handoff="always")
    with running_service(settings) as service:
        from shoal.services.engine.tokenizer import Tokenizer
        from shoal.services.engine.weights.checkpoint import find_weights
        from shoal.services.evaluation.needles import bury

        state = admin.status(service.http)
        tokenizer = Tokenizer(find_weights(settings.model))
        tokens = min(_TOKENS, state["covered_tokens"] or _TOKENS, state["context"])
        text = " ".join(bury(tokenizer, [_BURIED], tokens - _ROOM_TOKENS, random.Random(0), ()))
        prompt = tokenizer.encode_request(f"{text}\n\n{_REQUEST}")
        prompt += tokenizer.encode(_BEGUN, whole=False)
        depth = text.index(_BURIED) / len(text)
        print(f"\nBuried {depth:.0%} of the way into {len(prompt):,} tokens: {_BURIED}")
        print(f"Request: {_REQUEST}\n")

        answers = {}
        for recipe in state["recipes"]:
            print(f"{recipe + ':':<10}{_BEGUN} ", end="", flush=True)
            answers[recipe] = service.ask(cold_request(prompt, recipe, _ANSWER_TOKENS))
            print(" ".join(answers[recipe].text.split()))

        rows = []
        for recipe, answer in answers.items():
            report, first_s = answer.report, answer.ttft_s
            speedup = answers["exact"].ttft_s / first_s
            times = f"{first_s:.2f} s ({speedup:.1f}x)", f"{first_s + report.decode_s:.2f} s"
            counts = report.filled_tokens, report.repaired_tokens, report.mended_tokens
            rows.append([recipe, *times, *counts])
        print(f"\n{table(_HEADER, rows)}\n", flush=True)
        print("Stopping", file=sys.stderr)
