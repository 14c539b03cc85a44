"""Everyday prompts of several turns: a long chat, a long system prompt, and a tool's result."""

import json
import random
from collections.abc import Sequence
from itertools import count

from shoal.services.evaluation.everyday.scene import Message, Scene, message, sample_asks
from shoal.services.evaluation.everyday.values import draw, sample_text

_SMALL_TALK = (
    "Any tips on {topic}?\nIt helps to {advice}. Many people also {advice2}.",
    "I keep putting off {topic}. What would you do?\nI would {advice}, and then {advice2}.",
    "My friend {first} asked me about {topic}.\nYou could tell {first} to {advice}.",
    "Is {count} minutes a day enough for {topic}?\nYes, {count} minutes is fine if you {advice}.",
    "Should I get a {item}?\nA {item} is useful, but compare a few prices before you decide.",
    "At work we have to {chore}. Where do I begin?\nList the steps, and ask the {team} team what "
    "they need first. Then {advice}.",
)
_OCCASIONS = ("hotel booking", "dentist appointment", "car rental", "boiler repair", "ferry trip")


def earlier_turns(rng: random.Random) -> Scene:
    """Builds a chat in which the user gave details in passing, long before the last turn."""
    values = draw(rng) | {"event": rng.choice(_OCCASIONS)}
    statements = (
        ("By the way, my name is {name}.", "I should introduce myself: I am {name}."),
        (
            "My {event} is on {date} at {time}, and the reference number is {reference}.",
            "I have a {event} with {company} on {date}. The reference number is {reference}.",
        ),
        ("We just moved. My address is now {address}, {town}.", "I live at {address} in {town}."),
        (
            "My phone number is {phone} and my email is {email}.",
            "You can reach me at {email}, or call {phone}.",
        ),
    )
    replies = ("Thanks, I will remember that.", "Noted.", "Got it. What else can I do for you?")
    details = [f"{rng.choice(ways).format(**values)}\n{rng.choice(replies)}" for ways in statements]
    rng.shuffle(details)
    asks = (
        (
            "Write the confirmation email.",
            "Hello,\n\nThis is to confirm my {event}. The reference number is",
        ),
        ("Draft a note that I can send them.", "Hello, my name is"),
        ("Fill in the form for me.", "My {event} is on"),
        ("Where should they send the papers?", "You told me that you live at"),
        (
            "Make me a signature for my messages.",
            "{name}\nMy email is",
        ),
        ("Remind me what is coming up.", "Your {event} has the reference number"),
        ("How can they get hold of me?", "They can call"),
    )

    def frame(parts: Sequence[str]) -> list[Message]:
        turns = (zip(("user", "assistant"), part.split("\n"), strict=True) for part in parts)
        return [message(role, content) for turn in turns for role, content in turn]

    padding = (sample_text(rng, *_SMALL_TALK) for _ in count())
    return Scene(details, padding, frame, sample_asks(rng, asks, values))


_POLICIES = (
    "Questions about the {product} go to the {team} team, who reply within {count} hours.",
    "Do not give advice on {topic}, even if the customer insists.",
    "If an order is {state}, say so plainly and do not guess at the cause.",
    "The {item} is sold only in the {town} branch.",
    "Never promise that the {team} team will {chore}.",
    "Keep answers about the {product} under {count} sentences, and avoid jargon.",
    "In {month}, mention that the {item} may take longer to arrive.",
)


def system_rules(rng: random.Random) -> Scene:
    """Builds a long system prompt of rules, which the customer's message does not quote."""
    values = draw(rng)
    rules = [
        "For a refund, the customer must write to {email} and quote the code {reference}.",
        "If anything is unsafe, tell the customer to call {phone} and ask for {other}.",
        "Returns must be sent to {address}, {town}, within {count} days.",
        "Express delivery costs {price}, and must be ordered before {time} at {site}.",
        "Complaints are handled by our manager, {name}, on extension {number}.",
    ]
    rng.shuffle(rules)
    asks = (
        ("I want my money back.", "I am sorry to hear that. For a refund,"),
        ("My {product} is giving off smoke!", "That is unsafe. Please call"),
        ("The {item} is the wrong size. What now?", "Returns must be sent"),
        ("I need it by tomorrow. Can you help?", "Yes. Express delivery"),
        ("This is not good enough. Who is in charge?", "Complaints are handled by"),
    )
    role = sample_text(
        rng, "You are the assistant of {company}.", "You answer customers for {company}."
    )
    bullet = rng.choice(("- ", "* ", ""))

    def frame(parts: Sequence[str]) -> list[Message]:
        listed = "\n".join(bullet + part for part in parts)
        return [message("system", f"{role} Follow these rules.\n\n{listed}")]

    padding = (sample_text(rng, *_POLICIES) for _ in count())
    return Scene(
        [r.format(**values) for r in rules], padding, frame, sample_asks(rng, asks, values)
    )


def tool_results(rng: random.Random) -> Scene:
    """Builds a tool's long JSON result, of which the answer reports a few entries."""
    values, indent = draw(rng), rng.choice((None, 1))
    entries = (
        {
            "type": "flight",
            "to": "{town}",
            "date": "{day}",
            "departs": "{time}",
            "code": "{reference}",
        },
        {"type": "hotel", "name": "The {place} Inn", "address": "{address}", "price": "{price}"},
        {"type": "driver", "name": "{other}", "phone": "{phone}"},
        {"type": "invoice", "number": "{number}", "from": "{company}", "url": "{site}"},
    )
    others = (
        {"type": "reminder", "text": "{chore}", "team": "{team}", "due": "{month}"},
        {"type": "order", "item": "{item}", "quantity": "{count}", "status": "{state}"},
        {"type": "note", "topic": "{topic}", "text": "{advice}"},
    )

    def to_json(entry: dict[str, str], fields: dict[str, str]) -> str:
        return json.dumps(
            {key: text.format(**fields) for key, text in entry.items()}, indent=indent
        )

    tool = rng.choice(("search_account", "list_items", "get_agenda"))
    asks = (
        ("So what is the plan?", "Your flight to {town} is on"),
        ("Where will I sleep?", "At The {place} Inn. The address is"),
        ("Who is picking me up?", "Your driver is {other}, whose phone is"),
        ("Is there anything to pay?", "Yes, invoice {number} from"),
        ("Give me only the entry that I need at the airport.", '{{"type": "flight", "to":'),
        ("Show me the bill as JSON.", '{{"type": "invoice", "number":'),
    )

    def frame(parts: Sequence[str]) -> list[Message]:
        return [
            message("user", "Look up everything in my account for next week's trip."),
            message("assistant", json.dumps({"name": tool, "arguments": {"period": "next week"}})),
            message("tool", "[\n" + ",\n".join(parts) + "\n]"),
            message("assistant", "I have the results. What would you like to know?"),
        ]

    details = [to_json(entry, values) for entry in rng.sample(entries, len(entries))]
    padding = (to_json(rng.choice(others), draw(rng)) for _ in count())
    return Scene(details, padding, frame, sample_asks(rng, asks, values))
