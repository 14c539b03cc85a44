"""Send a prompt to a running service, with the key in $SHOAL_API_KEY, and print the answer."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.cli import flags
from shoal.cli.table import printable
from shoal.services.infra.errors import InvalidRequestError, ShoalError
from shoal.services.infra.files import MAX_TEXT_BYTES, decode_text, read_bytes, read_text

if TYPE_CHECKING:
    from shoal.client import Client, Prompt

_MOST_MEDIA_BYTES = 16 * 2**20
_NUMBERS = {
    "max_tokens": int, "min_tokens": int, "top_p": float, "top_k": int, "min_p": float,
    "repetition_penalty": float, "presence_penalty": float, "frequency_penalty": float, "seed": int,
    "thinking_token_budget": int,
}  # fmt: skip
_OPTIONS = (
    *_NUMBERS, "recipe", "temperature", "stop", "ignore_eos", "regex", "choice", "cache_salt",
    "deterministic", "keep", "reasoning_effort",
)  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", help="by default, or with -, standard input")
    source.add_argument("--file", type=Path, help="read the prompt from this file")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    mode.add_argument(
        "--chat", action="store_true", help="go on talking: each line of standard input is a turn"
    )
    for medium in ("image", "video"):
        parser.add_argument(
            f"--{medium}", dest="media", action="append", default=[], metavar="FILE",
            type=partial(_named, medium), help="shown before the prompt; may be repeated",
        )  # fmt: skip
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--recipe", help="by default, the service's")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, which is greedy")
    for name, kind in _NUMBERS.items():
        metavar = "N" if kind is int else "X"
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="may be repeated")
    parser.add_argument("--ignore-eos", action="store_true")
    parser.add_argument("--reasoning-effort", metavar="LEVEL", help="none turns thinking off")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json-schema", type=Path, metavar="FILE", help="that the answer keeps to")
    form.add_argument("--regex", help="that the answer matches")
    form.add_argument(
        "--choice", action="append", metavar="TEXT", help="one of the answers allowed"
    )
    parser.add_argument("--cache-salt", metavar="TEXT", help="share blocks only within this salt")
    parser.add_argument(
        "--deterministic", action="store_true", help="use no deepened or warm blocks"
    )
    parser.add_argument(
        "--keep", action="append", metavar="TEXT", help="that pruning must not drop"
    )
    parser.add_argument("--report", action="store_true", help="say where the time went")
    flags.add_service(parser, ["grpc_port"])


def run(arguments: Namespace) -> None:
    from shoal.client import Client

    if arguments.raw and (arguments.system or arguments.media):
        flag = "system" if arguments.system else arguments.media[0][0]
        raise ShoalError(f"--{flag} needs the chat template, which --raw leaves out")
    media = [{kind: read_bytes(path, _MOST_MEDIA_BYTES)} for kind, path in arguments.media]
    options = {name: getattr(arguments, name) for name in _OPTIONS}
    if arguments.json_schema is not None:
        options["json_schema"] = read_text(arguments.json_schema)
        if not options["json_schema"].strip():
            raise ShoalError(f"{arguments.json_schema} is empty")
    system = {"role": "system", "content": arguments.system}
    messages: list[dict[str, Any]] = [system] if arguments.system else []
    with Client(flags.address(arguments), tls=flags.tls_from(arguments)) as client:
        for text in _turns(arguments) if arguments.chat else [_prompt(arguments)]:
            turn = {"role": "user", "content": text, "media": media}
            try:
                prompt = text if arguments.raw else [*messages, turn]
                answer = _answer(client, prompt, options, arguments.report)
                messages += [turn, {"role": "assistant", "content": answer}]
                media = []
            except InvalidRequestError as error:
                if not (arguments.chat and sys.stdin.isatty()):
                    raise
                print(f"shoal: {printable(str(error))}", file=sys.stderr)  # the chat goes on


def _named(kind: str, path: str) -> tuple[str, Path]:
    return kind, Path(path)


def _answer(client: "Client", prompt: "Prompt", options: Any, with_report: bool) -> str:
    """Prints an answer as it streams in, and returns its text. A thought goes to standard error."""
    from shoal.services.infra import rpc

    pieces, is_thinking = [], False
    for reply in client.stream(prompt, **options):
        if reply.reasoning or is_thinking:
            is_thinking = not (reply.text or reply.finish_reason)
            print(reply.reasoning, end="" if is_thinking else "\n\n", file=sys.stderr, flush=True)
        pieces.append(reply.text)
        print(reply.text, end="\n" if reply.finish_reason else "", flush=True)
    if with_report:
        for name, value in (rpc.as_dict(reply.usage) | rpc.as_dict(reply.report)).items():
            text = f"{value:.3f}" if name.endswith("_s") else value
            if name == "dropped":
                text = " ".join(f"{span['start']}:{span['end']}" for span in value)
            print(f"{name:<18} {text}", file=sys.stderr)
    return "".join(pieces)


def _turns(arguments: Namespace) -> Iterator[str]:
    """Yields the user's turns: any prompt that was given, and then each line of standard input."""
    if arguments.prompt is not None or arguments.file is not None:
        yield _prompt(arguments)
    if not sys.stdin.isatty():
        yield from filter(None, map(str.strip, _piped().split("\n")))
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and history)
    with suppress(EOFError):
        while True:
            if line := decode_text(os.fsencode(input("> ")), "the line").strip():
                yield line
    print()


def _prompt(arguments: Namespace) -> str:
    if arguments.file is not None:
        text = read_text(arguments.file)
    elif arguments.prompt not in (None, "-"):
        text = decode_text(os.fsencode(arguments.prompt), "the prompt")
    elif sys.stdin.isatty():
        raise ShoalError("prompt: give it as an argument, with --file, or on standard input")
    else:
        text = _piped()
    if not text.strip():
        raise ShoalError("prompt: it is empty")
    # Blank space at the end of a file is its editor's choice, not part of the question.
    return text if arguments.raw else text.rstrip()


def _piped() -> str:
    return decode_text(sys.stdin.buffer.read(MAX_TEXT_BYTES + 1), "standard input")
