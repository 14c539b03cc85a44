"""Combines a request's thinking budget, structured output and tools into one grammar."""

from collections.abc import Collection

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.thoughts import ThoughtState, ThoughtTags, budget_of_effort
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.lark import (
    ANY_TEXT,
    Expression,
    Lark,
    either,
    json_of,
    optional,
    repeated,
)
from shoal.services.gateway.tools.call_rules import CallRules
from shoal.services.gateway.tools.dialects import HARMONY
from shoal.services.gateway.tools.schemas import to_json, tools_on_offer
from shoal.services.infra.errors import InvalidRequestError, first_line, shortened

_CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")
_LINE_BREAKS = Expression(r"/\n{1,2}/?")  # around a thought


def grammar_of(
    request: GenerateRequest,
    chat: ChatFormat,
    state: ThoughtState,
    end_tokens: Collection[int],
    max_tokens: int,
) -> pb.Grammar | None:
    """Returns the grammar that the answer must follow, or None if it is unconstrained."""
    fields = [name for name in _CONSTRAINTS if getattr(request, name)]
    if len(fields) > 1:
        raise InvalidRequestError(f"{fields[0]}: cannot be given together with {fields[1]}")
    lark, budget = Lark(chat.tag_tokens, end_tokens), _budget(request, chat, state, max_tokens)
    answer = _answer(request, fields[0], lark) if fields else None
    # Any of gpt-oss's messages could be another thought, so a budget has to bind them all.
    binds_all = budget is not None and chat.dialect == HARMONY
    if tools_on_offer(request) and (answer or binds_all or _binds_calls(request)):
        fields.append("tools")
    elif not fields and budget is None:
        return None
    field = " or ".join(fields) or "thinking_token_budget"
    if request.ignore_eos:
        raise InvalidRequestError(f"ignore_eos: an answer that keeps to {field} has to end")
    body = (
        _body(request, answer, "tools" in fields, chat, state, lark)
        if fields or binds_all
        else None
    )
    if chat.thought is not None and state is not ThoughtState.NONE:
        body = _after_thought(body, chat, state, budget, lark)
    assert body is not None
    return pb.Grammar(lark=lark.text(body), field=field)


def _budget(
    request: GenerateRequest, chat: ChatFormat, state: ThoughtState, max_tokens: int
) -> int | None:
    """Returns the most tokens in the thought, or None if nothing has to cut one short."""
    if chat.thought is None or state in (ThoughtState.NONE, ThoughtState.CLOSED):
        return None
    is_given = request.HasField("thinking_token_budget")
    budget = (
        request.thinking_token_budget if is_given else budget_of_effort(request, chat.writes.effort)
    )
    if budget is None or budget >= max_tokens:
        return None
    if chat.thought.closing[0] in chat.tag_tokens:
        return budget
    if is_given:
        raise InvalidRequestError(
            f"thinking_token_budget: this needs a token for {chat.thought.closing[0]}, "
            "which the model lacks"
        )
    return None


def _binds_calls(request: GenerateRequest) -> bool:
    is_strict = any(tool.strict for tool in request.tools)
    return is_strict or _requires_call(request) or not _allows_many_calls(request)


def _requires_call(request: GenerateRequest) -> bool:
    return request.tool_choice == "required" or bool(request.tool_name)


def _allows_many_calls(request: GenerateRequest) -> bool:
    is_parallel = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    return is_parallel and not request.tool_name


def _answer(request: GenerateRequest, constraint: str, lark: Lark) -> Expression:
    value = getattr(request, constraint)
    chars = len(value) + sum(map(len, request.choice))
    limits.require_at_most(constraint, chars, limits.GRAMMAR_CHARS, "characters")
    if constraint == "json_schema":
        return lark.rule(json_of(limits.json_object(constraint, value), lenient=False))
    if constraint == "regex":
        return lark.rule(f"/{regex_to_lark(value, 'dws')}/")
    if constraint == "grammar":
        return lark.rule(f"%lark {{\n{_as_lark(value)}\n}}")
    # A terminal, since the parser takes no more than 2,000 alternatives in a rule.
    return lark.rule(" | ".join(map(to_json, value)), is_terminal=True)


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except MemoryError:
        raise
    except Exception as error:  # it raises plain Exceptions
        reason = shortened(" ".join(first_line(error).split()), 200)
        raise InvalidRequestError(f"grammar: it is neither Lark nor GBNF: {reason!r}") from error


def _body(
    request: GenerateRequest,
    answer: Expression | None,
    has_tools: bool,
    chat: ChatFormat,
    state: ThoughtState,
    lark: Lark,
) -> Expression:
    """Returns the expression for what follows any thought."""
    is_in_message = state is ThoughtState.NONE
    header = chat.thought.before_answer if chat.thought and not is_in_message else ()
    text = lark.sequence(*header, answer or ANY_TEXT)
    if not has_tools:
        return text
    tools = [pair for pair in enumerate(request.tools) if request.tool_name in ("", pair[1].name)]
    rules = CallRules(lark, chat.dialect, tools, _allows_many_calls(request))
    is_harmony = chat.dialect == HARMONY
    ending = HARMONY.between if is_harmony and is_in_message else ()
    calls = lark.sequence(*ending, rules.only_calls())
    if _requires_call(request):
        return calls
    return either(calls, text) if answer or is_harmony else rules.text_or_calls()


def _after_thought(
    body: Expression | None, chat: ChatFormat, state: ThoughtState, budget: int | None, lark: Lark
) -> Expression:
    """Puts a thought before the body. With no body, anything may follow the thought."""
    tags, gap = chat.thought, Expression("") if chat.dialect == HARMONY else _LINE_BREAKS
    assert tags is not None
    if body is None:
        after, opening = repeated(lark.any_token()), chat.dialect.opening
        calls = [optional(lark.sequence(opening, after))] if opening in chat.tag_tokens else []
        without_thought = lark.sequence(ANY_TEXT, *calls)
    else:
        without_thought = lark.rule(body)
        after = lark.sequence(gap, without_thought)
    if state is ThoughtState.CLOSED:
        return after
    rest = lark.sequence(_rest_of_thought(tags, budget, lark), after)
    if body is None and budget and budget > 1:  # a model may end its answer within its thought
        rest = either(rest, f"{lark.any_token(tags.closing[0])}{{0,{budget - 1}}}")
    if state is ThoughtState.OPEN:
        return rest
    return either(lark.sequence(gap, *tags.opening, rest), without_thought)


def _rest_of_thought(tags: ThoughtTags, budget: int | None, lark: Lark) -> Expression:
    closing = tags.closing[0]
    if closing not in lark.tag_tokens:
        return lark.sequence(lark.through(closing), *tags.closing[1:])
    if budget == 0:
        return lark.sequence(*tags.closing)
    count = "*" if budget is None else f"{{0,{budget}}}"
    return lark.sequence(Expression(lark.any_token(closing) + count), *tags.closing)
