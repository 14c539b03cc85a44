"""Describes how each family of models writes a tool call.

A dialect is data. `call_reader.py` parses by it, `call_rules.py` makes a grammar of it, and
`chat/conversation.py` writes by it where a chat template cannot.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Slot(Enum):
    """A part of a call that differs from one call to the next."""

    NAME = auto()
    JSON = auto()  # the arguments, as an object
    OBJECT = auto()  # a JSON object with both the name and the arguments
    PARAMETERS = auto()  # the arguments, each between tags
    ID = auto()  # perhaps `CALL_ID` and an id, which we replace


Part = str | Slot
"""A text is one tag, or blank space, or holds neither. Reading takes any blank space for any."""

CALL_ID = "[CALL_ID]"


@dataclass(frozen=True)
class ParameterTags:
    """The tags around one argument. Nothing is escaped, so only the schema tells a value's type."""

    before_key: str
    after_key: tuple[str, ...]
    after_value: str
    padding: str = ""  # on both sides of the value


@dataclass(frozen=True)
class ToolDialect:
    """A model's calls are `before`, then each `call` with `between` them, and then `after`."""

    name: str
    call: tuple[Part, ...]
    before: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    other_call: tuple[Part, ...] = ()  # which the model may write in place of `call`
    arguments_key: str = "arguments"  # in an OBJECT
    parameter_tags: ParameterTags | None = None
    has_short_ids: bool = False  # its template takes only ids of nine letters and digits

    @property
    def opening(self) -> str:
        """The tag that begins the calls. With none, they must be the start of the answer."""
        first = (*self.before, *self.call)[0]
        return first if isinstance(first, str) else ""

    @property
    def tags(self) -> set[str]:
        """Every fixed text that may be a token of its own."""
        parts = {*self.before, *self.call, *self.between, *self.after, *self.other_call}
        if around := self.parameter_tags:
            parts |= {around.before_key, *around.after_key, around.after_value}
        if Slot.ID in parts:
            parts.add(CALL_ID)
        return {part for part in parts if isinstance(part, str) and part.startswith(("<", "["))}


HERMES = ToolDialect(
    "Hermes", ("<tool_call>", "\n", Slot.OBJECT, "\n", "</tool_call>"), between=("\n",)
)
QWEN_XML = ToolDialect(
    "Qwen's XML",
    ("<tool_call>", "\n", "<function=", Slot.NAME, ">", "\n", Slot.PARAMETERS,
     "</function>", "\n", "</tool_call>"),
    between=("\n",),
    parameter_tags=ParameterTags("<parameter=", (">",), "</parameter>", padding="\n"),
)  # fmt: skip
GLM = ToolDialect(
    "GLM",
    ("<tool_call>", Slot.NAME, "\n", Slot.PARAMETERS, "</tool_call>"),
    between=("\n",),
    parameter_tags=ParameterTags("<arg_key>", ("</arg_key>", "\n", "<arg_value>"), "</arg_value>"),
)
LLAMA = ToolDialect("Llama", (Slot.OBJECT,), between=(";", " "), arguments_key="parameters")
MISTRAL_LIST = ToolDialect(
    "Mistral's list",
    (Slot.OBJECT,),
    before=("[TOOL_CALLS]", " ", "["),
    between=(",", " "),
    after=("]",),
    has_short_ids=True,
)
GRANITE = ToolDialect(
    "Granite", (Slot.OBJECT,), before=("<|tool_call|>", " ", "["), between=(",", " "), after=("]",)
)
MISTRAL = ToolDialect(
    "Mistral", ("[TOOL_CALLS]", Slot.NAME, Slot.ID, "[ARGS]", Slot.JSON), has_short_ids=True
)


def _deepseek_tag(words: str) -> str:
    """Spells a tag with DeepSeek's wide bars, and its low blocks in place of spaces."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, _CALL_END, _CALLS_END = (
    _deepseek_tag(f"tool {words}")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
DEEPSEEK_V3 = ToolDialect(
    "DeepSeek-V3",
    (_CALL_BEGIN, "function", _SEPARATOR, Slot.NAME, "\n", "```json", "\n", Slot.JSON, "\n", "```",
     _CALL_END),
    before=(_CALLS_BEGIN,),
    between=("\n",),
    after=(_CALLS_END,),
)  # fmt: skip
DEEPSEEK_V3_1 = ToolDialect(
    "DeepSeek-V3.1",
    (_CALL_BEGIN, Slot.NAME, _SEPARATOR, Slot.JSON, _CALL_END),
    before=(_CALLS_BEGIN,),
    after=(_CALLS_END,),
)
# gpt-oss writes a message for each thought, call or answer. Its header says which it is.
HARMONY = ToolDialect(
    "gpt-oss",
    ("<|channel|>", "commentary to=functions.", Slot.NAME, " ", "<|constrain|>", "json",
     "<|message|>", Slot.JSON),
    other_call=(" to=functions.", Slot.NAME, "<|channel|>", "commentary json", "<|message|>",
                Slot.JSON),
    between=("<|end|>", "<|start|>", "assistant"),
)  # fmt: skip

_BY_MARKS = (
    (HARMONY, ("<|channel|>",)),
    (DEEPSEEK_V3, (_CALLS_BEGIN, "```json")),
    (DEEPSEEK_V3_1, (_CALLS_BEGIN,)),
    (MISTRAL, ("[TOOL_CALLS]", "[ARGS]")),
    (MISTRAL_LIST, ("[TOOL_CALLS]",)),
    (GRANITE, ("<|tool_call|>", "JSON list")),
    (GLM, ("<tool_call>", "<arg_key>")),
    (QWEN_XML, ("<tool_call>", "<function=")),
    (HERMES, ("<tool_call>",)),
    (LLAMA, ("tools", '"parameters"')),
)


def dialect_of(template: str) -> ToolDialect | None:
    """Infers the dialect from a chat template. It may be none that we know."""
    found = (dialect for dialect, marks in _BY_MARKS if all(mark in template for mark in marks))
    return next(found, None)
