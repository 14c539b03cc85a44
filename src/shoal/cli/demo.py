"""Start a small service, and ask it for a buried fact under each recipe."""

import random
import sys
from argparse import ArgumentParser, Namespace

from shoal.cli import flags
from shoal.cli.table import table

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 3000
# Alone in its text: among facts that look alike, so small a model often takes the wrong one.
_FACT = "access code for the iron safe", "8339622"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=_MODEL, metavar="MODEL", help=f"default: {_MODEL}"
    )


def run(arguments: Namespace) -> None:
    from shoal import admin
    from shoal.loadtest.service import running_service
    from shoal.proto.inference_pb2 import GenerateRequest

    settings = flags.settings_from(arguments, handoff="always")
    with running_service(settings) as service:
        from shoal.services.engine.checkpoint import find_weights
        from shoal.services.engine.tokenizer import Tokenizer
        from shoal.services.evaluation.needles import Fact, needle_of

        state = admin.status(service.http)
        tokenizer = Tokenizer(find_weights(settings.model))
        tokens = min(_TOKENS, state["context"] - 64)
        needle = needle_of(tokenizer, [Fact(*_FACT)], tokens, random.Random(0), ())
        fact = needle.facts[0].sentence
        depth = needle.text.index(fact) / len(needle.text)
        request = GenerateRequest(max_tokens=32, temperature=0)
        request.token_ids.extend(tokenizer.encode_request(needle.request))
        print(f"\nBuried {depth:.0%} of the way into {len(request.token_ids):,} tokens: {fact}")
        print(f"Question: {needle.question}\n")

        answers = {}
        for recipe in state["recipes"]:
            request.recipe = recipe
            print(f"{recipe + ':':<10}", end="", flush=True)
            answers[recipe] = service.ask(request)
            print(" ".join(answers[recipe].text.split()))

        rows = []
        for recipe, answer in answers.items():
            report = answer.last.report
            times_s = report.queue_s, report.prefill_s, report.handoff_s, report.first_token_s
            speedup = answers["exact"].to_first_token_s / answer.to_first_token_s
            rows.append(
                [
                    recipe,
                    f"{answer.to_first_token_s:.2f} s ({speedup:.1f}x)",
                    *(f"{time_s:.2f} s" for time_s in times_s),
                    report.filled_tokens,
                    report.repaired_tokens,
                ]
            )
        header = (
            "recipe",
            "first token",
            "queue",
            "prefill",
            "handoff",
            "sample",
            "filled",
            "repaired",
        )
        print(f"\n{table(header, rows)}\n", flush=True)
        print("Stopping", file=sys.stderr)
