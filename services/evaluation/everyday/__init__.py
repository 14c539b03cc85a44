"""Seeded prompts that look like everyday use, generated so that nothing has to be downloaded.

The end of such a prompt often does not point at all that its answer needs: "write the confirmation
email" names neither the date nor the reference that the email will copy from far back.
"""

import random
from collections.abc import Sequence
from itertools import islice

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.everyday import conversations, texts
from shoal.services.evaluation.everyday.scene import Ask, Message, Scene
from shoal.services.evaluation.questions import Document, Question, shared_length
from shoal.services.infra.errors import InvalidRequestError

_SCENES = {
    "turns": conversations.earlier_turns,
    "rules": conversations.system_rules,
    "tools": conversations.tool_results,
    "records": texts.records,
    "code": texts.code,
    "quotation": texts.quotation,
    "summary": texts.summary,
}
KINDS = tuple(_SCENES)
_DEPTHS = (0.05, 0.85)  # between which the details lie, as shares of the prompt


def everyday_document(tokenizer: Tokenizer, kind: str, tokens: int, seed: int) -> Document:
    """Returns questions that share a long opening. The longest prompt has `tokens` tokens."""
    rng = random.Random(f"{kind} {seed}")
    scene = _SCENES[kind](rng)
    depths = sorted(rng.uniform(*_DEPTHS) for _ in scene.details)
    padding: list[str] = []
    while True:
        opening = scene.frame(_insert_details(scene, depths, padding))
        prompts = [_prompt(tokenizer, opening, ask) for ask in scene.asks]
        excess = max(map(len, prompts)) - tokens
        if excess >= 0:
            break
        while excess < 0:
            padding += islice(scene.padding, 1)
            excess += max(len(tokenizer.encode(padding[-1], whole=False)), 1)
    return Document(tokens, [Question(kind, prompt) for prompt in _trim(prompts, excess, tokens)])


def _insert_details(scene: Scene, depths: Sequence[float], padding: Sequence[str]) -> list[str]:
    parts = list(padding)
    for depth, detail in reversed([*zip(depths, scene.details, strict=True)]):
        parts.insert(round(depth * len(padding)), detail)
    return parts


def _prompt(tokenizer: Tokenizer, opening: Sequence[Message], ask: Ask) -> list[int]:
    """Encodes a prompt. The request joins the last message if that is the user's."""
    *earlier, last = opening
    if last["role"] == "user":
        messages = [*earlier, {**last, "content": f"{last['content']}\n\n{ask.request}"}]
    else:
        messages = [*opening, {"role": "user", "content": ask.request}]
    try:
        prompt = tokenizer.encode_chat(messages, thinking=False)
    except InvalidRequestError:  # there is no template, or it lacks one of these roles
        lines = (f"{turn['role'].title()}: {turn['content']}" for turn in messages)
        prompt = tokenizer.encode_request("\n\n".join(lines))
    return prompt + tokenizer.encode(ask.lead, whole=False)


def _trim(prompts: Sequence[list[int]], excess: int, tokens: int) -> list[list[int]]:
    """Takes the excess from late in the opening, past the details if there is room for them."""
    end = round(shared_length(prompts) * (1 + _DEPTHS[1]) / 2)
    return [(prompt[: max(end - excess, 0)] + prompt[end:])[-tokens:] for prompt in prompts]
