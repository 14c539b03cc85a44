"""Needle-in-a-haystack questions, on numbers and words buried in a long text."""

import random
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation import filler
from shoal.services.infra.errors import ShoalError

THINGS = (
    "red door", "garden gate", "iron safe", "wine cellar", "boat shed", "clock tower",
    "green cabinet", "attic room", "silver chest", "back office", "tool store", "music room",
    "west tunnel", "radio hut", "map drawer", "glass case",
)  # fmt: skip
WORDS = (
    "walrus", "saffron", "trombone", "glacier", "pelican", "marzipan", "asteroid", "bamboo",
    "volcano", "penguin", "cinnamon", "tornado", "giraffe", "emerald", "accordion", "octopus",
    "lavender", "pyramid", "flamingo", "cactus", "dolphin", "nutmeg", "telescope", "kangaroo",
    "sapphire", "avocado", "hedgehog", "origami", "tulip", "zeppelin", "mandolin", "papaya",
)  # fmt: skip
KINDS = {"number": "access code", "word": "code word", "uuid": "serial key"}
_FACTS = 4  # in each text: the one asked for, and others to confuse it with
_MAX_SENTENCE_CHARS = 400


@dataclass(frozen=True)
class Fact:
    """A value to be recalled, and what it is the value of."""

    subject: str
    value: str

    @property
    def lead(self) -> str:
        return f"The {self.subject} is"

    @property
    def sentence(self) -> str:
        return f"{self.lead} {self.value}."


@dataclass(frozen=True)
class Needle:
    """A text with facts buried in it, and a question about one of them."""

    text: str
    facts: Sequence[Fact]  # the question is about the first

    @property
    def question(self) -> str:
        return f"What is the {self.facts[0].subject}?"

    @property
    def request(self) -> str:
        return f"{self.text}\n\n{self.question}"

    def prompt(self, tokenizer: Tokenizer) -> list[int]:
        """Encodes the question and the answer's first words, lest a small model ramble."""
        lead = tokenizer.encode(self.facts[0].lead, whole=False)
        return tokenizer.encode_request(self.request) + lead

    def is_answered_by(self, reply: str) -> bool:
        return self.facts[0].value.lower() in reply.lower()


def split_sentences(prose: str) -> list[str]:
    """Splits prose into sentences, cutting up very long ones so that a prompt fills evenly."""
    pieces = re.split(r"(?<=[.!?])\s+", " ".join(prose.split()))
    step = _MAX_SENTENCE_CHARS
    return [piece[at : at + step] for piece in pieces for at in range(0, len(piece), step)]


def make_needle(tokenizer: Tokenizer, tokens: int, seed: int, prose: Sequence[str] = ()) -> Needle:
    """Returns a question whose prompt has `tokens` tokens, give or take a few.

    Even seeds ask for a number and odd ones for a word. The facts lie at random depths in `prose`,
    a list of sentences, or else in generated filler.
    """
    rng = random.Random(seed)
    facts = []
    words = rng.sample(WORDS, _FACTS)
    for index, thing in enumerate(rng.sample(THINGS, _FACTS)):
        if (seed + index) % 2:
            facts.append(Fact(f"code word for the {thing}", words[index].title()))
        else:
            facts.append(Fact(f"access code for the {thing}", str(rng.randrange(10**6, 10**7))))
    bare = Needle(" ".join(fact.sentence for fact in facts), facts)
    room = tokens - len(bare.prompt(tokenizer))
    if room < 0:
        raise ShoalError(f"{tokens} tokens are too few for a question on buried facts")
    return Needle(" ".join(bury(tokenizer, [f.sentence for f in facts], room, rng, prose)), facts)


def make_value(kind: str, rng: random.Random, words: list[str]) -> str:
    """Returns a random number, UUID or word. A word is removed from `words`."""
    if kind == "uuid":
        return str(uuid.UUID(int=rng.getrandbits(128), version=4))
    return words.pop().title() if kind == "word" else str(rng.randrange(10**6, 10**7))


def bury(
    tokenizer: Tokenizer, facts: Sequence[str], room: int, rng: random.Random, prose: Sequence[str]
) -> list[str]:
    """Returns `room` tokens of other sentences, with the facts among them at random depths."""
    sentences = _take(tokenizer, _source(prose, rng), room)
    for fact in facts:
        sentences.insert(rng.randrange(max(len(sentences), 1)), fact)
    return sentences


def _source(prose: Sequence[str], rng: random.Random) -> Iterator[str]:
    if not prose:
        return filler.sentences(rng)
    return chain(prose[rng.randrange(len(prose)) :], cycle(prose))


def _take(tokenizer: Tokenizer, source: Iterator[str], room: int) -> list[str]:
    """Takes sentences until they fill the room, cutting the last one short."""
    taken = []
    while room > 0:
        pieces = tokenizer.encode(f" {next(source)}", whole=False)
        taken.append(tokenizer.decode(pieces[:room]).strip())
        room -= max(len(pieces), 1)
    return taken
