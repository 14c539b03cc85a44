"""Reads the user's own prompts, and question files in SQuAD's format."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.questions import ANSWER_TOKENS, Question
from shoal.services.evaluation.tasks import Passage
from shoal.services.infra.errors import InvalidRequestError, ShoalError, nearest, quoted
from shoal.services.infra.files import read_text
from shoal.services.infra.json_records import RecordError, json_records
from shoal.services.recipes.protection import Spelling

MOST_PROMPTS = 10_000
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_OF_A_CHAT = ("tools", "tool_choice", "chat_template_kwargs")  # what else reaches the template
_OF_A_MESSAGE = ("name", "tool_calls", "tool_call_id", "function_call")

Render = Callable[[Mapping[str, Any]], list[int]]
"""Turns a chat request in OpenAI's form into tokens."""


@dataclass(frozen=True)
class UserPrompt:
    """Represents one prompt from the user's files: text to continue, or a conversation."""

    where: str  # its file and line
    text: str = ""  # to be continued
    turns: Sequence[tuple[str, str]] = ()  # or else a conversation's roles and contents
    answers: Sequence[str] = ()  # any of which is right
    keep: Sequence[str] = ()
    chat: Mapping[str, Any] = field(default_factory=dict)  # the conversation, with any tools

    def question(self, tokenizer: Tokenizer, context: int, render: Render) -> Question:
        """Tokenizes the prompt, and checks that it fits the context and holds what it keeps."""
        room = context - ANSWER_TOKENS
        too_long = ShoalError(f"{self.where}: the prompt is over the limit of {room} tokens")
        chars = len(self.text) + sum(len(content) for _, content in self.turns)
        if chars > room * tokenizer.longest_token_chars:
            raise too_long
        try:
            tokens = render(self.chat) if self.chat else tokenizer.encode(self.text)
        except InvalidRequestError as error:
            raise ShoalError(f"{self.where}: {error}") from error
        if len(tokens) > room:
            raise too_long
        spelling = Spelling(tokenizer, tokens)
        if not all(map(spelling.holds, self.keep)):
            raise ShoalError(f"{self.where}: keep has text that is not in the prompt")
        keep = spelling.protected(self.turns, self.keep)
        return Question("own", tokens, self.answers, is_one_enough=True, keep=keep)


def read_prompts(paths: Sequence[Path]) -> list[UserPrompt]:
    """Reads a prompt from each record of a JSON file.

    Any other file is one prompt, to be continued.
    """
    prompts: list[UserPrompt] = []
    for path in paths:
        text = read_text(path)
        in_file: Iterator[UserPrompt] = iter(
            [UserPrompt(str(path), text.strip())] if text.strip() else []
        )
        if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text):
            in_file = (
                _user_prompt(record, f"{path}, line {n}") for n, record in _records(text, path)
            )
        before = len(prompts)
        for prompt in in_file:
            prompts.append(prompt)
            if len(prompts) > MOST_PROMPTS:
                raise ShoalError(f"{prompt.where}: at most {MOST_PROMPTS:,} prompts can be given")
        if len(prompts) == before:
            raise ShoalError(f"{path} has no prompt")
    return prompts


def read_squad(path: Path) -> list[Passage]:
    """Reads passages and their questions.

    It also takes a record for each question, as the Hugging Face hub exports them.
    """
    found: dict[str, list[tuple[str, Sequence[str]]]] = {}
    for line, record in _records(read_text(path), path):
        asked = None
        try:
            for context, asked in _squad_questions(record):
                given = asked["answers"]
                answers = given["text"] if isinstance(given, dict) else [a["text"] for a in given]
                if not _are_texts([context, asked["question"]]) or not _are_texts(answers):
                    raise TypeError
                if answers := [answer.strip() for answer in answers if answer.strip()]:
                    found.setdefault(context.strip(), []).append((asked["question"], answers))
        except (KeyError, TypeError) as error:
            cause = f": {error} is missing" if isinstance(error, KeyError) else ""
            if isinstance(asked, dict) and "id" in asked:  # a whole file may be one line
                cause += f", at or after the question {quoted(str(asked['id']))}"
            raise ShoalError(f"{path}, line {line}: not in SQuAD's format{cause}") from error
    if not found:
        raise ShoalError(f"{path} has no question with an answer")
    return [Passage(text, questions) for text, questions in found.items()]


def _squad_questions(record: Any) -> Iterator[tuple[Any, Any]]:
    if "question" in record:
        yield record["context"], record
        return
    for article in [record] if "paragraphs" in record else record["data"]:
        for paragraph in article["paragraphs"]:
            yield from ((paragraph["context"], asked) for asked in paragraph["qas"])


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    try:
        yield from json_records(text)
    except RecordError as error:
        raise ShoalError(f"{path}, line {error.line}: {error}") from error


def _user_prompt(record: Any, where: str) -> UserPrompt:
    fields = {"prompt": record} if isinstance(record, str) else record
    if not isinstance(fields, dict) or ("prompt" in fields) == ("messages" in fields):
        names = [] if not isinstance(fields, dict) or "prompt" in fields else list(fields)
        hint = next(filter(None, (nearest(name, ["prompt", "messages"]) for name in names)), "")
        raise ShoalError(f"{where}: give an object with either prompt or messages{hint}")
    answers, keep = (_texts(fields.get(name), name, where) for name in ("answer", "keep"))
    if "prompt" in fields:
        if not _are_texts([fields["prompt"]]) or not fields["prompt"].strip():
            raise ShoalError(f"{where}: prompt must be text, and not empty")
        if fields.get("tools"):
            raise ShoalError(f"{where}: tools need messages, and not a prompt")
        return UserPrompt(where, fields["prompt"], answers=answers, keep=keep)
    try:
        turns = [(message["role"], _content(message)) for message in fields["messages"]]
    except (KeyError, TypeError):
        turns = []
    if not turns or not all(_are_texts(list(turn)) for turn in turns):
        raise ShoalError(f"{where}: messages must be a list, each with a role and text as content")
    for role in {role for role, _ in turns} - _ROLES.keys():
        raise ShoalError(f"{where}: unknown role {quoted(role)}; choose from {', '.join(_ROLES)}")
    turns = [(_ROLES[role], content) for role, content in turns]
    messages = [
        {"role": role, "content": content, **_picked(message, _OF_A_MESSAGE)}
        for (role, content), message in zip(turns, fields["messages"], strict=True)
    ]
    chat = {"messages": messages, **_picked(fields, _OF_A_CHAT)}
    return UserPrompt(where, turns=turns, answers=answers, keep=keep, chat=chat)


def _picked(fields: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if fields.get(name)}


def _content(message: Any) -> Any:
    """Returns a message's text, which a turn that calls tools may lack."""
    content = message.get("content") or "" if "tool_calls" in message else message["content"]
    return "\n".join(part["text"] for part in content) if isinstance(content, list) else content


def _texts(given: Any, name: str, where: str) -> list[str]:
    values = given if isinstance(given, list) else [] if given is None else [given]
    texts = [str(value) if type(value) in (int, float) else value for value in values]
    if not _are_texts(texts):
        raise ShoalError(f"{where}: {name} must be text, or a list of texts")
    return [text.strip() for text in texts if text.strip()]


def _are_texts(values: Any) -> bool:
    """Says whether this is a list of strings with no lone surrogate, which JSON can spell."""
    return isinstance(values, list) and all(
        isinstance(value, str) and not re.search("[\ud800-\udfff]", value) for value in values
    )
