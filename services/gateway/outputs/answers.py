"""Turns one answer's tokens into replies, and replies into a whole answer."""

from collections import deque
from collections.abc import Iterable, Sequence

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateReply, GenerateRequest, TokenLogprobs
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.thoughts import ThoughtState
from shoal.services.gateway.outputs.detokenizer import CONTEXT_TOKENS, Detokenizer, StopMatcher
from shoal.services.gateway.outputs.parser import AnswerParser
from shoal.services.gateway.tools.schemas import tools_on_offer


class _LogprobAligner:
    """Keeps tokens and their text together, so that a reply's log-probabilities spell its text."""

    def __init__(self) -> None:
        self._textless: list[pb.Token] = []  # which go out with the next token that has text
        self._waiting: deque[tuple[list[pb.Token], int]] = deque()  # with their characters
        self._waiting_chars = 0
        self._text = ""

    def add(self, token: pb.Token, chars: int, cleared: str) -> None:
        """Takes a token, the length of its text, and the text that is no longer held back."""
        self._text += cleared
        self._textless.append(token)
        if chars:
            self._waiting.append((self._textless, chars))
            self._waiting_chars += chars
            self._textless = []

    def take(self, held_chars: int) -> tuple[str, list[pb.Token]]:
        """Returns the tokens that have no part in the last `held_chars`, and their text."""
        due = []
        while self._waiting and self._waiting_chars - self._waiting[0][1] >= held_chars:
            tokens, chars = self._waiting.popleft()
            due += tokens
            self._waiting_chars -= chars
        end = max(len(self._text) - (self._waiting_chars - held_chars), 0)
        text, self._text = self._text[:end], self._text[end:]
        return text, due

    def take_all(self) -> tuple[str, list[pb.Token]]:
        text, due = self.take(0)
        return text, due + self._textless


class AnswerStream:
    """Detokenizes one answer, applies its stop strings, and parses its thought and its calls."""

    def __init__(
        self,
        request: GenerateRequest,
        index: int,
        prompt: Sequence[int],
        tokenizer: Tokenizer,
        chat: ChatFormat,
        thought: ThoughtState | None,
    ) -> None:
        """`thought` is None if the prompt is no conversation."""
        self.tokens = 0
        self.reasoning_tokens = 0
        self.finish_reason = ""
        self._index = index
        self._tokenizer = tokenizer
        self._min_tokens = request.min_tokens
        self._shows_end_token = request.include_stop_str_in_output
        self._prompt_to_return = prompt if request.return_token_ids else ()
        self._aligner = _LogprobAligner() if request.HasField("logprobs") else None
        self._stops = StopMatcher(list(request.stop), request.include_stop_str_in_output)
        is_skipping = request.skip_special_tokens or not request.HasField("skip_special_tokens")
        self._skipped = tokenizer.special_tokens if is_skipping else frozenset()
        is_continued = thought is None or request.continue_final_message
        before = prompt[-CONTEXT_TOKENS:] if is_continued else ()
        self._detokenizer = Detokenizer(
            tokenizer.decode_all, [token for token in before if token not in self._skipped]
        )
        self._parser: AnswerParser | None = None
        self._tag_of_token: dict[int, str] = {}
        self._chars = 0  # that the parser has been given, or will be
        schemas = {tool.name: tool.parameters for tool in tools_on_offer(request)}
        if thought is not None and (schemas or chat.thought):
            self._parser = AnswerParser(chat, thought, schemas)
            tags = chat.tag_tokens if schemas or chat.thought is None else chat.thought.tags
            self._tag_of_token = {t: tag for tag, t in chat.tag_tokens.items() if tag in tags}

    def reply_to(self, token: pb.Token) -> GenerateReply:
        """Returns the reply for the answer's next token. It has no text while that is held back."""
        self.tokens += 1
        token_id, reason, parser = token.id, token.finish_reason, self._parser
        is_hidden = token_id in self._skipped and token_id not in self._tag_of_token
        is_hidden |= reason == "stop" and not self._shows_end_token
        piece = self._detokenizer.push(None if is_hidden else token_id, bool(reason))
        text = self._stops.push(piece, bool(reason), self.tokens > self._min_tokens)
        reply = GenerateReply(token_ids=[token_id], index=self._index)
        if self._stops.stop:
            reason, reply.stop_string = "stop", self._stops.stop
        if parser is None:
            reply.text = text
        else:
            if (tag := self._tag_of_token.get(token_id)) and tag in piece:
                parser.scanner.mark_token(self._chars + piece.rindex(tag))
            self._chars += len(piece)
            was_thinking = parser.is_thinking
            parser.push(text, bool(reason), reply)
            self.reasoning_tokens += was_thinking or parser.is_thinking
            if reason == "stop" and parser.has_calls:
                reason = "tool_calls"
        if self.tokens == 1:
            reply.prompt_token_ids.extend(self._prompt_to_return)
        if self._aligner is not None:
            held = self._stops.held_chars + (parser.held_chars if parser else 0)
            self._aligner.add(token, len(piece), reply.text)
            reply.text, due = self._aligner.take_all() if reason else self._aligner.take(held)
            reply.token_ids[:] = [released.id for released in due]
            reply.logprobs.extend(released.logprobs for released in due)
            self._add_texts(reply.logprobs)
        if token.prompt_logprobs:
            reply.prompt_logprobs.extend(token.prompt_logprobs)
            self._add_texts(reply.prompt_logprobs)
        if reason:
            self.finish_reason = reply.finish_reason = reason
        return reply

    def _add_texts(self, entries: Iterable[TokenLogprobs]) -> None:
        for entry in entries:
            for candidate in (entry.chosen, *entry.top):
                candidate.raw = self._tokenizer.bytes_of(candidate.token_id)
                candidate.text = candidate.raw.decode(errors="replace")


class ReplyCollector:
    """Joins streamed replies, so that a whole answer is always what its stream adds up to."""

    def __init__(self) -> None:
        self._answers: dict[int, tuple[GenerateReply, list[str], list[str]]] = {}

    def add(self, reply: GenerateReply) -> None:
        if reply.index not in self._answers:
            self._answers[reply.index] = GenerateReply(), [], []
        whole, texts, thoughts = self._answers[reply.index]
        whole.MergeFrom(reply)
        texts.append(reply.text)
        thoughts.append(reply.reasoning)

    def answers(self) -> list[GenerateReply]:
        for whole, texts, thoughts in self._answers.values():
            whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
            whole.ClearField("tool_call_deltas")
        return [self._answers[index][0] for index in sorted(self._answers)]
