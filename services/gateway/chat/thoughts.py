"""Describes how a model marks its thought, and whether an answer may begin with one."""

from dataclasses import dataclass
from enum import Enum, auto

from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.gateway.tools.dialects import HARMONY, ToolDialect

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_BUDGET_OF_EFFORT = {"minimal": 256, "low": 2048}  # for a template that knows of no effort


class ThoughtState(Enum):
    """Where the prompt leaves the model."""

    NONE = auto()  # in text that has no thought to come
    OPTIONAL = auto()  # where it may open a thought
    OPEN = auto()
    CLOSED = auto()  # just after a thought, which may be empty


@dataclass(frozen=True)
class ThoughtTags:
    """The texts around a thought. The first of `closing` is what ends it."""

    opening: tuple[str, ...]
    closing: tuple[str, ...]
    before_answer: tuple[str, ...] = ()

    @property
    def tags(self) -> set[str]:
        parts = *self.opening, *self.closing, *self.before_answer
        return {part for part in parts if part.startswith(("<", "["))}

    def state_after(self, prompt_end: str) -> ThoughtState:
        """Returns the state after a generation prompt, given its last few tokens as text."""
        if prompt_end.rstrip().endswith("".join(self.opening)):
            return ThoughtState.OPEN
        is_closed = prompt_end.rstrip().endswith(self.closing[0])
        return ThoughtState.CLOSED if is_closed else ThoughtState.OPTIONAL

    def state_within(self, content: str) -> ThoughtState:
        """Returns the state at the end of an assistant's message that is to be continued."""
        is_open = content.rfind("".join(self.opening)) > content.rfind(self.closing[0])
        return ThoughtState.OPEN if is_open else ThoughtState.NONE


CHANNELS = ThoughtTags(
    ("<|channel|>", "analysis", "<|message|>"),
    HARMONY.between,
    before_answer=("<|channel|>", "final", "<|message|>"),
)
_PAIRS = ThoughtTags(("<think>",), ("</think>",)), ThoughtTags(("[THINK]",), ("[/THINK]",))


def thought_tags_of(template: str, dialect: ToolDialect) -> ThoughtTags | None:
    """Infers the tags from a chat template. A model that does not think has none."""
    if dialect == HARMONY:
        return CHANNELS
    return next((pair for pair in _PAIRS if any(tag in template for tag in pair.tags)), None)


def budget_of_effort(request: GenerateRequest, template_reads_effort: bool) -> int | None:
    """Returns the most tokens of thought that `reasoning_effort` allows, if it sets a limit."""
    if request.reasoning_effort == "none":
        return 0
    return None if template_reads_effort else _BUDGET_OF_EFFORT.get(request.reasoning_effort)
