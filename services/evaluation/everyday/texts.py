"""Everyday prompts with one long text in them: records, code, prose to quote, and minutes."""

import random
from collections.abc import Callable, Sequence
from itertools import count, islice

from shoal.services.evaluation import filler
from shoal.services.evaluation.everyday.scene import (
    QUESTIONS,
    Ask,
    Message,
    Scene,
    message,
    sample_asks,
)
from shoal.services.evaluation.everyday.values import draw, sample_text

_LAYOUTS = (
    ("name,reference,town,phone,balance\n", "{name},{reference},{town},{phone},{price}"),
    (
        "| Name | Joined | Email | Team |\n|---|---|---|---|\n",
        "| {name} | {day} | {email} | {team} |",
    ),
    ("", "Customer: {name}; order: {reference}; item: {item}; address: {address}"),
    ("", "{name} ({company}) paid {price} on {date}, receipt {reference}."),
)


def _pasted(
    heading: str, joiner: str, ending: str = ""
) -> Callable[[Sequence[str]], list[Message]]:
    """Returns a frame in which the user pastes the parts under a heading."""
    return lambda parts: [message("user", heading + joiner.join(parts) + ending)]


def records(rng: random.Random) -> Scene:
    """Builds a table of similar rows. An answer copies one, and often goes on to the next."""
    header, layout = rng.choice(_LAYOUTS)
    rows = [draw(rng) for _ in range(QUESTIONS)]
    requests = (
        "Show me the record for {name}.",
        "Copy out the rows from {name} onward.",
        "{name} is on the phone. What do we have on file?",
    )
    lead = layout[: layout.index("{", layout.index("{name}") + 1)].rstrip()
    asks = [Ask(rng.choice(requests).format(**row), lead.format(**row)) for row in rows]
    heading = sample_text(
        rng, "Here is the {team} team's list.", "These are the records of {company}."
    )
    padding = (sample_text(rng, layout) for _ in count())
    frame = _pasted(f"{heading}\n\n{header}", "\n")
    return Scene([layout.format(**row) for row in rows], padding, frame, asks)


_VERBS = ("load", "check", "merge", "send", "price", "rank", "sync", "parse", "close", "audit")
_NOUNS = ("order", "ticket", "invoice", "parcel", "account", "batch", "report", "shift", "quote")
_BODIES = (
    '    if {noun}.status == "{state}":\n        return {arg} * {number}\n'
    '    raise ValueError("{reference}: ask the {team} team")',
    '    reply = session.get("{site}", timeout={count})\n    return reply.json()["{colour}_{arg}"]',
    "    kept = [row for row in {noun}.rows if row.{arg} > {number}]\n"
    "    return sorted(kept, key=lambda row: row.{team}_rank)[:{count}]",
    '    log.info("{chore} for %s", {noun}.id)\n'
    '    return notify("{email}", {arg}, retries={count})',
)


def code(rng: random.Random) -> Scene:
    """Builds a module, one of whose functions the answer must repeat or edit."""

    def function() -> dict[str, str]:
        values = draw(rng) | {"noun": rng.choice(_NOUNS)}
        values["arg"] = rng.choice(("limit", "weight", "amount", "score", "level", "margin"))
        values["function"] = f"{rng.choice(_VERBS)}_{values['town'].lower()}_{values['noun']}"
        source = "def {function}({noun}, {arg}={count}):\n" + rng.choice(_BODIES)
        return values | {"source": source.format(**values)}

    requests = (
        "Show me {function} again.",
        "Rewrite {function} so that it is easier to read.",
        "I think {function} has a bug. Print it, and then explain it.",
        "Move {function} to a file of its own.",
    )
    needed = [function() for _ in range(QUESTIONS)]
    asks = [
        Ask(
            rng.choice(requests).format(**target),
            f"```python\ndef {target['function']}({target['noun']},",
        )
        for target in needed
    ]
    heading = sample_text(rng, "This is {team}.py:", "Here is a module from the code of {company}.")
    padding = (function()["source"] for _ in count())
    frame = _pasted(f"{heading}\n\n```python\n", "\n\n\n", "\n```")
    return Scene([target["source"] for target in needed], padding, frame, asks)


_PASSAGES = (
    ("the will", "The will of {name}", " left {price} and a {item} to {other} of {address}."),
    ("the fire", "The great fire began", " at {time} on {date}, in a shed owned by {company}."),
    ("the ship", "The last ship to call", " was the {place}, under {name}, with {number} sacks."),
    ("the plaque", "The plaque on the wall reads", ': "To {name} of {town}, who saved {count}."'),
    ("the census", "The census found", " {number} people in {town}, and {count} more in {place}."),
    ("the prize", "The first prize went", " to {name}, whose {item} later sold for {price}."),
    ("the lease", "The lease was signed", " by {other} on {date}, and filed as {reference}."),
)


def quotation(rng: random.Random) -> Scene:
    """Builds a long text, from which the answer quotes a passage and what follows it."""
    sentences = filler.sentences(rng)
    requests = (
        "Quote the passage about {}, word for word.",
        "What exactly does the text say about {}?",
        "Copy the paragraph that mentions {}.",
    )
    details, asks = [], []
    for subject, start, rest in rng.sample(_PASSAGES, QUESTIONS):
        values = draw(rng)
        details.append(" ".join([(start + rest).format(**values), *islice(sentences, 2)]))
        lead = f'The text says: "{start.format(**values)}'
        asks.append(Ask(rng.choice(requests).format(subject), lead))
    heading = sample_text(
        rng, "Read this history of {town}.", "This chapter is from a book by {name}."
    )
    padding = (" ".join(islice(sentences, rng.randint(1, 4))) for _ in count())
    return Scene(details, padding, _pasted(f"{heading}\n\n", "\n\n"), asks)


_REMARKS = (
    "{first} said that the {team} team still has to {chore}.",
    "There was a short discussion of whether to {chore}, with no conclusion.",
    "{first} asked about the {item}, and was told that it is {state}.",
    "The {team} team would like more time to {chore}, perhaps until {month}.",
    "{first} suggested a lunchtime talk on {topic}.",
    "Several people felt that it is best to {advice}.",
)


def summary(rng: random.Random) -> Scene:
    """Builds a meeting's minutes. A request for a summary names none of what it will hold."""
    values = draw(rng)
    outcomes = [
        "The board decided to buy {number} units from {company}, at {price} each.",
        "The new director will be {name}, who joins from the {town} office.",
        "The next meeting will be held on {date} at {time}, at {address}.",
        "The main risk is that permit {reference} expires in {count} days, warned {other}.",
    ]
    rng.shuffle(outcomes)
    asks = (
        ("Summarise these minutes.", "The board decided to"),
        ("Give me the main points in a few lines.", "- The new director"),
        ("Write a short update for those who were away.", "Hello all,\n\nThe next meeting"),
        ("Is there anything that I should worry about?", "The main risk is that permit"),
        ("Turn this into a press release.", "Today the board decided to buy"),
        ("What goes in my calendar?", "The next meeting will be"),
    )
    heading = sample_text(
        rng, "Minutes of the {month} meeting.", "Here are my notes from today's meeting."
    )
    padding = (sample_text(rng, *_REMARKS) for _ in count())
    frame = _pasted(f"{heading}\n\n", rng.choice(("\n", " ", "\n\n")))
    return Scene(
        [o.format(**values) for o in outcomes], padding, frame, sample_asks(rng, asks, values)
    )
