"""Turns one answer's tokens into replies, and replies into a whole answer."""

from collections import deque
from collections.abc import Iterable, Sequence

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateReply, GenerateRequest, TokenLogprobs
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.outputs.detokenizer import Detokenizer, StopMatcher
from shoal.services.gateway.tools.call_parser import ToolCallParser
from shoal.services.gateway.tools.dialects import ToolDialect, tools_on_offer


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
    """Detokenizes one answer, and applies its stop strings and its tool-call parser."""

    def __init__(
        self,
        request: GenerateRequest,
        index: int,
        prompt: Sequence[int],
        tokenizer: Tokenizer,
        dialect: ToolDialect,
    ) -> None:
        self.tokens = 0
        self.finish_reason = ""
        self._index = index
        self._tokenizer = tokenizer
        self._min_tokens = request.min_tokens
        self._aligner = _LogprobAligner() if request.HasField("logprobs") else None
        source = request.batch[index // max(request.n, 1)] if request.batch else request
        self._detokenizer = Detokenizer(tokenizer.decode, () if source.messages else prompt)
        self._stops = StopMatcher(list(request.stop))
        self._calls = None
        if tools := tools_on_offer(request):
            self._calls = ToolCallParser(dialect, {tool.name: tool.parameters for tool in tools})

    def reply_to(self, token: pb.Token) -> GenerateReply:
        """Returns the reply for the answer's next token. It has no text while that is held back."""
        self.tokens += 1
        reason = token.finish_reason
        piece = self._detokenizer.push(None if reason == "stop" else token.id, bool(reason))
        text = self._stops.push(piece, bool(reason), self.tokens > self._min_tokens)
        if self._stops.stopped:
            reason = "stop"
        reply = GenerateReply(text=text, token_ids=[token.id], index=self._index)
        if self._calls is not None:
            reply.text, calls = self._calls.push(text, bool(reason))
            reply.tool_calls.extend(calls)
            if reason == "stop" and self._calls.count:
                reason = "tool_calls"
        if self._aligner is not None:
            held = self._stops.held_chars + (self._calls.held_chars if self._calls else 0)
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
        self._answers: dict[int, tuple[GenerateReply, list[str]]] = {}

    def add(self, reply: GenerateReply) -> None:
        if reply.index not in self._answers:
            self._answers[reply.index] = GenerateReply(), []
        whole, texts = self._answers[reply.index]
        whole.MergeFrom(reply)
        texts.append(reply.text)

    def answers(self) -> list[GenerateReply]:
        for whole, texts in self._answers.values():
            whole.text = "".join(texts)
        return [self._answers[index][0] for index in sorted(self._answers)]
