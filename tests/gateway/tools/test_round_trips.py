"""What a family's template writes for a call is read back, and the grammar takes it."""

import json
from functools import partial

import pytest
from llguidance import LLMatcher, LLTokenizer

from shoal.proto.inference_pb2 import GenerateRequest, Message, Tool, ToolCall
from shoal.services.gateway.chat.thoughts import ThoughtState
from shoal.services.gateway.inputs.grammars import grammar_of
from shoal.services.infra.errors import InvalidRequestError
from support.chats import FAMILIES

WRITE = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "mode": {"$ref": "#/$defs/mode"},
        "count": {"type": "integer", "minimum": 1},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}},
        "note": {"type": ["string", "null"]},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
    "$defs": {
        "mode": {"enum": ["1", "append"]},
        "place": {"type": "object", "properties": {"x": {"type": "boolean"}}},
    },
}
TOOLS = [Tool(name="write", parameters=json.dumps(WRITE), strict=True), Tool(name="write_all")]
TEXT = 'if a < b:\n\treturn "é 🐟" \\ [1, {2}]\n'
ARGUMENTS = {"text": TEXT, "mode": "1", "count": 12, "places": [{"x": True}], "note": "007"}
CALLS = [("write", ARGUMENTS), ("write_all", {})]
USER = Message(role="user", content="Hello")
THINKERS = ["qwen3", "qwen3_5", "glm", "deepseek", "gpt-oss"]
every_family = pytest.mark.parametrize("name", FAMILIES)


def written(model, calls, thought=""):
    """Returns the state that the prompt leaves, and the tokens that the model writes after it."""
    made = [
        ToolCall(id=f"call_{at}", name=name, arguments=json.dumps(arguments))
        for at, (name, arguments) in enumerate(calls)
    ]
    results = [Message(role="tool", tool_call_id=call.id, content="Done") for call in made]
    turn = Message(role="assistant", tool_calls=made, reasoning=thought)
    prompt = model.text([USER], tools=TOOLS)
    whole = model.text([USER, turn, *results], tools=TOOLS)
    tags, state = model.chat.thought, ThoughtState.NONE
    if tags:
        state = tags.state_after(prompt)
    if not whole.startswith(prompt):  # which has opened a thought that the template leaves out
        prompt, state = prompt.removesuffix("<think>\n"), ThoughtState.CLOSED
    assert whole.startswith(prompt)
    tokens = model.tokenizer.encode(whole.removeprefix(prompt))
    return state, tokens[: tokens.index(model.end)]


def in_one_turn(model, calls, thought=""):
    """Like `written`, but joins the calls as the model would where its template takes just one."""
    if model.chat.writes.parallel_calls or not model.chat.writes.calls:
        return written(model, calls, thought)
    state, tokens = written(model, calls[:1], thought)
    for call in calls[1:]:
        tokens += model.tokenizer.encode("".join(model.chat.dialect.between))
        tokens += written(model, [call])[1]
    return state, tokens


def accepts(model, state, tokens, **fields):
    request = GenerateRequest(**{"tools": TOOLS} | fields)
    lark = grammar_of(request, model.chat, state, [model.end], 1000).lark
    if not hasattr(model, "for_grammars"):
        model.for_grammars = LLTokenizer(model.backend.to_str(), eos_token=model.end)
    matcher = LLMatcher(model.for_grammars, LLMatcher.grammar_from_lark(lark), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    for token in (*tokens, model.end):
        if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
            return False
        matcher.consume_token(token)
    return True


def calls_in(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@every_family
def test_parallel_calls_come_back_and_their_arguments_stream(model_of, name):
    model, thought = model_of(name), "Let me see." * (name in THINKERS)
    state, tokens = in_one_turn(model, CALLS, thought)
    added = model.backend.get_added_tokens_decoder()
    text_of = model.tokenizer.decode
    by_letter = [
        small
        for token in tokens
        for small in (
            [token]
            if token in added or not text_of([token]).isascii()
            else model.spelt(text_of([token]))
        )
    ]
    for cut in tokens, by_letter:
        replies, whole = model.replies(cut, state, tools=TOOLS)
        assert (calls_in(whole), whole.text, whole.reasoning) == (CALLS, "", thought)
        assert whole.finish_reason == "tool_calls"
        deltas = [delta for reply in replies for delta in reply.tool_call_deltas]
        for index, call in enumerate(whole.tool_calls):
            first, *others = own = [delta for delta in deltas if delta.index == index]
            assert (first.id, first.name, any(d.id for d in others)) == (call.id, call.name, False)
            assert "".join(delta.arguments for delta in own) == call.arguments
        assert max(len(delta.arguments) for delta in deltas) < len(TEXT)


@every_family
def test_an_answer_cut_at_any_token_loses_nothing_and_invents_no_call(model_of, name):
    model, calls = model_of(name), [("write", {"text": "first", "count": 1}), ("write_all", {})]
    state, tokens = in_one_turn(model, calls)
    for end in range(len(tokens)):
        _, whole = model.replies(tokens[:end], state, "length", tools=TOOLS)
        assert calls_in(whole) == calls[: len(whole.tool_calls)]
        assert whole.finish_reason == "length"
        if "first" in model.tokenizer.decode(tokens[:end]):
            assert whole.tool_calls or "first" in whole.text


@every_family
def test_a_call_to_no_known_tool_is_text(model_of, name):
    model = model_of(name)
    state, tokens = written(model, [("erase", {"path": "everything"})])
    replies, whole = model.replies(tokens, state, tools=TOOLS)
    assert "erase" in whole.text and "everything" in whole.text  # noqa: PT018
    assert whole.finish_reason == "stop"
    assert not any(reply.tool_calls or reply.tool_call_deltas for reply in replies)


@every_family
def test_the_grammar_takes_just_the_calls_that_the_request_allows(model_of, name):
    model, thought = model_of(name), "I might call it." * (name in THINKERS)
    one, two = in_one_turn(model, CALLS[:1], thought), in_one_turn(model, CALLS, thought)
    for choice in ("auto", "required"):
        assert accepts(model, *two, tool_choice=choice)
        assert accepts(model, *one, tool_choice=choice, parallel_tool_calls=False)
        assert not accepts(model, *two, tool_choice=choice, parallel_tool_calls=False)
        for wrong in ({"count": 0}, {"mode": "2"}, {"places": [{"x": 1}]}, {"other": 1}):
            call = written(model, [("write", ARGUMENTS | wrong)], thought)
            assert not accepts(model, *call, tool_choice=choice), wrong
    assert not accepts(model, *written(model, [("write", {"text": "a"})], thought))
    assert accepts(model, *one, tool_name="write")
    assert not accepts(model, *one, tool_name="write_all")
    header = "<|channel|>final<|message|>" * (name == "gpt-oss")
    state = ThoughtState.OPTIONAL if header else ThoughtState.NONE
    words = model.tokenizer.encode(f"{header}Just words.")
    assert accepts(model, state, words)
    assert not accepts(model, state, words, tool_choice="required")


@pytest.mark.parametrize("name", THINKERS)
def test_a_schema_binds_after_the_thought_and_a_budget_ends_that(model_of, name):
    model = model_of(name)
    tags, encode = model.chat.thought, model.tokenizer.encode

    def answer(thought, text):
        opening, closing = "".join(tags.opening), "".join(tags.closing + tags.before_answer)
        return ThoughtState.OPTIONAL, [*encode(opening), *encode(thought), *encode(closing + text)]

    schema = {"tools": [], "json_schema": '{"const": [1]}'}
    assert accepts(model, *answer(" one <tool_call> two", "[1]"), **schema)
    assert not accepts(model, *answer(" one", "[2]"), **schema)
    for others in schema, {"tools": []}, {"tools": TOOLS[1:]}:
        assert accepts(model, *answer(" one two", "[1]"), thinking_token_budget=2, **others)
        assert not accepts(model, *answer(" one two", "[1]"), thinking_token_budget=1, **others)
        assert accepts(model, *answer("", "[1]"), reasoning_effort="none", **others)
        assert not accepts(model, *answer(" one", "[1]"), reasoning_effort="none", **others)
    call = written(model, CALLS[1:], "So")
    assert accepts(model, *call, tools=TOOLS[1:], thinking_token_budget=9)


def test_a_budget_alone_lets_an_answer_end_within_its_thought_until_it_is_spent(model_of):
    model = model_of("qwen3")
    tokens = model.tokenizer.encode("".join(model.chat.thought.opening) + " one two")
    may_end = partial(accepts, model, ThoughtState.OPTIONAL, tokens, tools=[])
    assert may_end(thinking_token_budget=3)
    assert not may_end(thinking_token_budget=2)
    assert not may_end(thinking_token_budget=3, json_schema='{"const": [1]}')


def test_parameters_that_each_copy_a_large_schema_are_refused(model_of):
    properties = {f"p{at}": {"$ref": "#/$defs/many"} for at in range(500)}
    schema = {"properties": properties, "$defs": {"many": {"enum": [*map(str, range(3000))]}}}
    tools = [Tool(name="f", parameters=json.dumps(schema), strict=True)]
    with pytest.raises(InvalidRequestError, match=r"^tools: \d+ characters, with a copy"):
        accepts(model_of("glm"), ThoughtState.NONE, [], tools=tools)


def test_a_strict_string_between_tags_keeps_its_pattern_by_being_quoted(model_of):
    model = model_of("qwen3_5")
    code = {"properties": {"code": {"type": "string", "pattern": "^[0-9]{3}$"}}}
    tools = [Tool(name="f", parameters=json.dumps(code), strict=True)]
    good, bad = (written(model, [("f", {"code": text})]) for text in ('"007"', '"07"'))
    assert accepts(model, *good, tools=tools)
    assert not accepts(model, *bad, tools=tools)
    assert calls_in(model.replies(good[1], good[0], tools=tools)[1]) == [("f", {"code": "007"})]
    tools[0].parameters = json.dumps({"anyOf": [code]})
    with pytest.raises(InvalidRequestError, match=r"tools\.0\.parameters: 'anyOf' cannot be enf"):
        accepts(model, *good, tools=tools)
