"""Generates documents, each with several questions. Most follow the tasks of RULER."""

import random
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.needles import KINDS, THINGS, WORDS, Fact, bury, make_value
from shoal.services.evaluation.questions import ANSWER_TOKENS, Document, Question, shared_length
from shoal.services.infra.errors import ShoalError

_SINGLES = {"number": "lucky number", "word": "secret password", "uuid": "tracking id"}
_KEYS, _VALUES, _HOPS, _CUTS, _FREQUENT = 4, 3, 4, 4, 3
_MAX_QUESTIONS = 10
_QUESTION_TOKENS = 32  # reserved for the question
_TURN_SENTENCES = 8
_CHARS_PER_TOKEN = 8  # generous
_REPLIES = ("I see. Go on.", "Thank you, I have noted that.", "Understood.", "Please tell me more.")


@dataclass(frozen=True)
class Passage:
    """A paragraph with questions on it, as in SQuAD."""

    text: str
    questions: Sequence[tuple[str, Sequence[str]]]  # each with its right answers


@dataclass(frozen=True)
class _Ask:
    task: str
    question: str
    lead: str  # the answer's first words, without which a small model tends to ramble
    references: Sequence[str]
    needles: Sequence[str] = ()

    @classmethod
    def about(cls, task: str, fact: Fact) -> "_Ask":
        return cls(task, f"What is the {fact.subject}?", fact.lead, [fact.value], [fact.sentence])


@dataclass(frozen=True)
class DocumentWriter:
    """Writes a document of about so many tokens for each task."""

    tokenizer: Tokenizer
    haystack: Sequence[str] = ()  # sentences to bury facts in; empty for generated ones

    def needles(self, tokens: int, rng: random.Random) -> Document:
        """Buries three single needles, four keys, a key of three values and a variable chain."""
        things, words = rng.sample(THINGS, _KEYS + 1), rng.sample(WORDS, len(WORDS))
        singles = [Fact(name, make_value(kind, rng, words)) for kind, name in _SINGLES.items()]
        kind, other = rng.sample(list(KINDS), 2)
        keyed = [
            Fact(f"{KINDS[kind]} for the {t}", make_value(kind, rng, words)) for t in things[1:]
        ]
        subject = f"{KINDS[other]}s for the {things[0]}"
        values = [make_value(other, rng, words) for _ in range(_VALUES)]
        several = [f"One of the {subject} is {value}." for value in values]
        chain, chain_ask = _variables(rng)
        first, second = rng.sample(keyed, 2)
        asks = [
            *(_Ask.about("single", fact) for fact in singles),
            *(_Ask.about("multi-key", fact) for fact in keyed),
            _Ask("multi-value", f"List all the {subject}.", f"The {subject} are", values, several),
            _Ask(
                "multi-query",
                f"What are the {first.subject} and the {second.subject}?",
                first.lead,
                [first.value, second.value],
                [first.sentence, second.sentence],
            ),
            chain_ask,
        ]
        facts = [*(fact.sentence for fact in (*singles, *keyed)), *several, *chain]
        sentences = self._buried(facts, tokens, rng)
        in_order = iter(chain)
        text = " ".join(next(in_order) if sentence in chain else sentence for sentence in sentences)
        return Document(tokens, [self._ask_about(text, ask) for ask in asks])

    def frequency(self, tokens: int, rng: random.Random) -> Document:
        """Asks for the most frequent words in a long list."""
        words = rng.sample(WORDS, len(WORDS))
        weights = [12] * _FREQUENT + [1] * (len(words) - _FREQUENT)
        listed = self.tokenizer.encode(" ".join(rng.choices(words, weights, k=tokens)), whole=False)
        text = self.tokenizer.decode(listed[: self._room("", tokens)]).rpartition(" ")[0]
        question = f"Which {_FREQUENT} words appear most often in the list above?"
        ask = _Ask("frequency", question, "The most frequent words are", words[:_FREQUENT])
        return Document(tokens, [self._ask_about(text, ask)])

    def qa(self, tokens: int, rng: random.Random, passages: Sequence[Passage]) -> Document:
        """Asks about passages that are drawn at random until they fill the prompt."""
        room, chosen = self._room("", tokens), []
        for passage in rng.sample(passages, min(len(passages), tokens // 16)):
            if (size := len(self.tokenizer.encode(passage.text)) + 2) <= room:
                chosen.append(passage)
                room -= size
        if not chosen:
            raise ShoalError(f"squad: no paragraph with a question fits in {tokens} tokens")
        text = "\n\n".join(passage.text for passage in chosen)
        asks = [
            _Ask("qa", f"Answer briefly, from the text above. {question}", "", answers)
            for passage in chosen
            for question, answers in passage.questions
        ]
        asked = (self._ask_about(text, a) for a in rng.sample(asks, min(len(asks), _MAX_QUESTIONS)))
        return Document(tokens, [replace(q, is_one_enough=True, answer_tokens=32) for q in asked])

    def chat(self, tokens: int, rng: random.Random) -> Document:
        """Writes a chat in which the user tells facts over many turns, and asks in the last."""
        words = rng.sample(WORDS, len(WORDS))
        kinds = zip(rng.sample(THINGS, _KEYS), ["number", "word"] * _KEYS, strict=False)
        facts = [
            Fact(f"{KINDS[kind]} for the {t}", make_value(kind, rng, words)) for t, kind in kinds
        ]
        sentences = self._buried([fact.sentence for fact in facts], tokens, rng)
        needed = {fact.sentence for fact in facts}
        turns = _turns(sentences)
        while len(self.tokenizer.encode_chat(turns)) > tokens - _QUESTION_TOKENS:
            others = [at for at, sentence in enumerate(sentences) if sentence not in needed]
            cut = {*rng.sample(others, -(-len(others) // 40))}
            turns = _turns(sentences := [s for at, s in enumerate(sentences) if at not in cut])
        questions = []
        for ask in (_Ask.about("chat", fact) for fact in facts):
            prompt = self.tokenizer.encode_chat([*turns, {"role": "user", "content": ask.question}])
            questions.append(self._question(prompt, ask))
        return Document(tokens, questions)

    def continuation(self, tokens: int, rng: random.Random, task: str, text: str) -> Document:
        """Cuts one excerpt of the text at several places, each to be continued."""
        wanted = tokens + ANSWER_TOKENS
        start = rng.randrange(max(len(text) - _CHARS_PER_TOKEN * wanted, 1))
        excerpt = self.tokenizer.encode(text[start : start + _CHARS_PER_TOKEN * wanted])
        if len(excerpt) < wanted:
            raise ShoalError(f"{task}: the text has too few tokens; {wanted} are needed")
        cuts = range(tokens, 0, -ANSWER_TOKENS)[:_CUTS]
        return Document(
            tokens,
            [Question(task, excerpt[:c], continuation=excerpt[c:][:ANSWER_TOKENS]) for c in cuts],
        )

    def _buried(self, facts: Sequence[str], tokens: int, rng: random.Random) -> list[str]:
        return bury(self.tokenizer, facts, self._room(" ".join(facts), tokens), rng, self.haystack)

    def _room(self, text: str, tokens: int) -> int:
        return tokens - len(self.tokenizer.encode_request(text)) - _QUESTION_TOKENS

    def _ask_about(self, text: str, ask: _Ask) -> Question:
        return self._question(self.tokenizer.encode_request(f"{text}\n\n{ask.question}"), ask)

    def _question(self, request: list[int], ask: _Ask) -> Question:
        encode, encode_request = self.tokenizer.encode, self.tokenizer.encode_request
        likely = encode(" " + ", ".join(ask.references), whole=False)
        needles = (encode(f" {needle}", whole=False)[1:-1] for needle in ask.needles)
        return Question(
            ask.task,
            request + encode(ask.lead, whole=False),
            ask.references,
            answer_tokens=len(likely) + 12 * len(ask.references) - 6,
            likely=likely,
            place=min(_positions(request, needles), default=None),
            keep=[range(shared_length([encode_request("a"), encode_request("b")]))],
        )


def _variables(rng: random.Random) -> tuple[list[str], _Ask]:
    names = ["".join(rng.choices(string.ascii_uppercase, k=5)) for _ in range(_HOPS + 1)]
    value = str(rng.randrange(10**4, 10**5))
    sources = [value, *(f"VAR {name}" for name in names)]
    chain = [f"VAR {name} = {source}." for name, source in zip(names, sources, strict=False)]
    question = f"Name all the variables that are assigned the value {value}."
    lead = f"{len(names)} variables are assigned the value {value}. They are:"
    return chain, _Ask("variables", question, lead, names)


def _turns(sentences: Sequence[str]) -> list[dict[str, str]]:
    turns = []
    for turn, at in enumerate(range(0, len(sentences), _TURN_SENTENCES)):
        turns.append({"role": "user", "content": " ".join(sentences[at : at + _TURN_SENTENCES])})
        turns.append({"role": "assistant", "content": _REPLIES[turn % len(_REPLIES)]})
    return turns


def _positions(prompt: list[int], needles: Iterable[list[int]]) -> Iterable[int]:
    for needle in needles:
        yield from (at for at in range(len(prompt)) if prompt[at : at + len(needle)] == needle)
