"""Describes what an everyday prompt is made of, before it is padded to a length."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

QUESTIONS = 5  # in each scene

Message = Mapping[str, str]


@dataclass(frozen=True)
class Ask:
    """One way to end the prompt: the user's request, and how the answer begins."""

    request: str
    lead: str = ""  # the answer's first words, without which a small model tends to ramble


@dataclass(frozen=True)
class Scene:
    """The details that the answers need, and endless padding that looks like them."""

    details: Sequence[str]  # they keep their order
    padding: Iterator[str]
    frame: Callable[[Sequence[str]], list[Message]]  # makes the opening from all of the parts
    asks: Sequence[Ask]


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def sample_asks(
    rng: random.Random, templates: Sequence[tuple[str, str]], values: Mapping[str, str]
) -> list[Ask]:
    """Chooses among pairs of a request and a lead, and puts the values in them."""
    chosen = rng.sample(templates, QUESTIONS)
    return [Ask(request.format(**values), lead.format(**values)) for request, lead in chosen]
