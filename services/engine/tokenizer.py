"""The model's tokenizer and chat template, from `transformers`."""

import hashlib
import re
import secrets
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateSyntaxError

from shoal.services.infra.errors import InvalidRequestError, ShoalError, first_line, shortened

TOKENIZER_FILES = (
    "config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "chat_template.*",
)  # fmt: skip


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    """Returns the contents, by name, of every file of a model that a Tokenizer reads."""
    paths = sorted(
        path for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()
    )
    return {path.name: path.read_bytes() for path in paths}


def load_renderer() -> Callable[..., Any]:
    """Returns the function behind `apply_chat_template`, which needs no torch."""
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


def template_problem(template: str) -> str:
    """Returns what is wrong with a chat template's syntax, or "" if nothing is."""
    if not template.strip():
        return "it is empty"
    try:
        load_renderer()(conversations=[], chat_template=template)
    except TemplateSyntaxError as error:
        return f"line {error.lineno}: {first_line(error)}"
    return ""


Segments = dict[bytes, "array[int]"]
"""The tokens of each stretch of a rendered chat between special tokens, by its text's digest."""


@dataclass(frozen=True)
class SegmentMemo:
    """Spares tokenising what an earlier turn had. Encoding a chat adds its segments to `used`."""

    known: Segments = field(default_factory=dict)
    used: Segments = field(default_factory=dict)


class Tokenizer:
    """Encodes text and chats, and decodes tokens. Unpickling one does not import torch."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        try:
            loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend: Any = loaded.backend_tokenizer
            loaded.encode("")  # sets the back end up as every call would, with no truncation
        except Exception as error:  # each back end raises its own types
            raise ShoalError(f"no usable tokenizer in {folder}: {first_line(error)}") from error
        self.longest_token_chars = max(map(len, loaded.get_vocab()))
        self._templates: str | dict[str, str] = loaded.chat_template or ""
        self._special_names = dict(loaded.special_tokens_map)
        self._bytes_by_char = _bytes_by_character(self._backend)
        self._added: dict[int, Any] = loaded.added_tokens_decoder
        self._control_tokens = {
            token: added
            for token, added in self._added.items()
            if added.special or added.content.startswith(("<", "["))
        }
        controls = self._control_tokens.values()
        self._control_pattern = self._pattern_of(controls)
        self._special_pattern = self._pattern_of([added for added in controls if added.special])
        self._wants_parts = hasattr(loaded, "image_token")
        self._separator = secrets.token_hex(16)
        self._verbatim_mark = secrets.token_hex(16)
        self._token_of_text = {added.content: token for token, added in self._added.items()}
        self.special_tokens = frozenset(t for t, added in self._added.items() if added.special)
        self._segment_starts = _segment_starts(self._added.values())

    @property
    def chat_template(self) -> str:
        return str(self._templates)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates)

    @property
    def template_variables(self) -> Iterable[str]:
        """The names under which the template is given special tokens, such as `bos_token`."""
        return self._special_names.keys()

    def with_chat_template(self, template: str) -> Self:
        """Returns a tokenizer that differs from this one only in its chat template."""
        changed = copy(self)
        changed._templates = template
        return changed

    def escaped(self, text: str) -> str:
        """Returns text whose control tokens stay plain text, even in the assistant's content."""
        return str(self._escape_controls(text, only_special=False))

    def verbatim(self, text: str) -> str:
        """Returns a stand-in for our own text in a message, whose control tokens stay tokens."""
        return f"{self._verbatim_mark}{text.encode().hex()}{self._verbatim_mark}"

    def encode(self, text: str, *, whole: bool = True) -> list[int]:
        """Encodes text. A `whole` text gets the model's special tokens, such as BOS."""
        return self._encode_each([text], whole)[0]

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        rewrite: Callable[[str], str] = str,
        thinking: bool | None = None,
        options: Mapping[str, Any] | None = None,
        memo: SegmentMemo | None = None,
    ) -> list[int]:
        """Renders and encodes a conversation. `rewrite` may change the text in between."""
        options = {**(options or {}), **({} if thinking is None else {"enable_thinking": thinking})}
        pieces = self.render_chat(messages, tools, options, rewrite).split(self._separator)
        segments = [segment for piece in pieces for segment in self._segments(piece)]
        digests = [hashlib.sha256(segment.encode()).digest() for segment in segments]
        memo = memo or SegmentMemo()
        pairs = zip(digests, segments, strict=True)
        new = {digest: segment for digest, segment in pairs if digest not in memo.known}
        encoded = self._encode_each([*new.values()], whole=False)  # the template writes its BOS
        memo.used.update((digest, memo.known[digest]) for digest in digests if digest not in new)
        memo.used.update(zip(new, (array("i", ids) for ids in encoded), strict=True))
        tokens = array("i")
        for digest in digests:
            tokens += memo.used[digest]
        return tokens.tolist()

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        options: Mapping[str, Any] | None = None,
        rewrite: Callable[[str], str] = str,
    ) -> str:
        """Renders a conversation, by default up to the start of the assistant's turn.

        Only the template may produce control tokens. One that is spelt out in a message gets a
        separator inside it, and so is encoded as plain text, except for visible ones, such as
        <think>, in the content of the assistant's own messages. `options` are the template's
        variables, `add_generation_prompt` and `continue_final_message`.
        """
        if not self.has_chat_template:
            raise InvalidRequestError("messages: this model has no chat template; send a prompt")
        if self._wants_parts:
            messages = [*map(_with_content_parts, messages)]
        escaped = [*map(self._escape_message, messages)]
        escaped_tools = self._escape_controls(list(tools), False) or None
        variables = {"add_generation_prompt": True} | self._escape_controls(options or {}, False)
        try:
            [text], _ = load_renderer()(
                conversations=[escaped],
                tools=escaped_tools,
                chat_template=self._template(has_tools=bool(tools)),
                **self._special_names | variables,
            )
            parts = text.split(self._verbatim_mark)
            parts[1::2] = (bytes.fromhex(part).decode() for part in parts[1::2])
            return rewrite("".join(parts))
        except MemoryError:
            raise
        except Exception as error:  # a template may raise whatever it likes
            reason = first_line(error).replace(self._separator, "").replace(self._verbatim_mark, "")
            raise InvalidRequestError(
                f"messages: the chat template says: {shortened(reason, 300)}"
            ) from error

    def encode_request(self, text: str) -> list[int]:
        """Encodes a chat of one user message, or without a template the text and a blank line."""
        if self.has_chat_template:
            return self.encode_chat([{"role": "user", "content": text}])
        return self.encode(f"{text}\n\n")

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        text: str = self._backend.decode(list(tokens), skip_special_tokens=not special)
        return text

    def decode_all(self, tokens: list[int]) -> str:
        """Decodes special tokens too. It is `decode` with less overhead, for each new token."""
        text: str = self._backend.decode(tokens, False)
        return text

    def starts(self, text: str) -> list[int]:
        """Returns where each token of a whole text begins in it, in characters."""
        starts, reached = [], 0
        for start, end in self._backend.encode_batch([text])[0].offsets:
            # An offset may leave out a leading space, and an added token such as BOS has none.
            starts.append(min(start, reached) if end > start else reached)
            reached = max(reached, end)
        return starts

    def is_special(self, token: int) -> bool:
        """Says whether decoding leaves the token out, unless asked not to."""
        return token in self.special_tokens

    def added_token(self, text: str) -> int | None:
        """Returns the added token for exactly this text, if the vocabulary has one."""
        return self._token_of_text.get(text)

    def bytes_of(self, token: int) -> bytes:
        """Returns a token's bytes in the middle of a text. They may be only part of a character."""
        piece: str = self._backend.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._bytes_by_char:
            return b"".join(self._bytes_by_char.get(char) or char.encode() for char in piece)
        if byte_token := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte_token[1])
        return piece.replace("\u2581", " ").encode()

    def _encode_each(self, texts: list[str], whole: bool) -> list[list[int]]:
        """Encodes each text separately. The batch call, unlike the single one, releases the GIL."""
        parts = self._backend.encode_batch_fast(texts, add_special_tokens=whole)
        return [part.ids for part in parts]

    def _pattern_of(self, added_tokens: Collection[Any]) -> re.Pattern[str]:
        """Matches within any text that may hold one of these tokens."""
        # Where a normaliser may make such a token of other characters, that is any text.
        if self._backend.normalizer and any(added.normalized for added in added_tokens):
            return re.compile("")
        return re.compile("|".join(re.escape(added.content) for added in added_tokens) or "(?!)")

    def _segments(self, text: str) -> list[str]:
        cuts = [0, *(match.start() for match in self._segment_starts.finditer(text)), len(text)]
        return [text[start:end] for start, end in pairwise(cuts) if end > start]

    def _template(self, has_tools: bool) -> str:
        if isinstance(named := self._templates, str):
            return named
        return named["tool_use" if has_tools and "tool_use" in named else "default"]

    def _escape_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        is_assistants = message["role"] == "assistant"
        return {
            name: self._escape_controls(value, is_assistants and name == "content")
            for name, value in message.items()
        }

    def _escape_controls(self, value: Any, only_special: bool) -> Any:
        """Puts a separator inside each control token that is spelt out in a JSON-like value."""
        if isinstance(value, Mapping):
            return dict(self._escape_controls(list(pair), only_special) for pair in value.items())
        if isinstance(value, list):
            return [self._escape_controls(item, only_special) for item in value]
        pattern = self._special_pattern if only_special else self._control_pattern
        if not isinstance(value, str) or not pattern.search(value):
            return value
        [encoded] = self._backend.encode_batch([value], add_special_tokens=False)
        cuts = [
            end - len(value[start:end].lstrip()) + 1  # a token may take in the space before it
            for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True)
            if token in self._control_tokens
            and (self._control_tokens[token].special or not only_special)
        ]
        parts = zip([0, *cuts], [*cuts, len(value)], strict=True)
        return self._separator.join(value[start:end] for start, end in parts)


def _segment_starts(added_tokens: Iterable[Any]) -> re.Pattern[str]:
    """Matches the tokens before which a text can be cut, with no change to how it is tokenised.

    Those are the special ones, except any that depends on its neighbours or is part of another.
    """
    added_tokens = list(added_tokens)
    every_text = "\0".join(added.content for added in added_tokens)
    texts = [
        re.escape(added.content)
        for added in added_tokens
        if added.special
        and not (added.lstrip or added.normalized or added.single_word)
        and every_text.count(added.content) == 1
    ]
    return re.compile("|".join(texts) or "(?!)")


def _bytes_by_character(backend: Any) -> dict[str, bytes]:
    """Maps a byte-level vocabulary's characters to bytes. For any other it is empty."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if "ByteLevel" not in repr(backend.decoder):
        return {}
    return {char: bytes([byte]) for byte, char in bytes_to_unicode().items()}


def _with_content_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Wraps plain text in a content part, since a vision model's template may skip a string."""
    if not isinstance(message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
