"""Calls as models really write them: loosely, wrongly, or only in passing."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json

from shoal.proto.inference_pb2 import GenerateReply, Tool
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.thoughts import CHANNELS, ThoughtState, ThoughtTags
from shoal.services.gateway.outputs.parser import AnswerParser
from shoal.services.gateway.outputs.scanner import Scanner
from shoal.services.gateway.tools import dialects
from shoal.services.gateway.tools.dialects import GLM, HARMONY, HERMES, LLAMA, QWEN_XML

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>"}}\n</tool_call>'
READ = ("f", '{"a": "</tool_call>"}')
TYPES = {
    "text": {"type": "string"},
    "optional": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "other": {"type": ["integer", "boolean", "array"]},
    "loop": {"$ref": "#/properties/loop"},
}
DIALECTS = [one for one in vars(dialects).values() if isinstance(one, dialects.ToolDialect)]


def xml(name="f", **values):
    inside = "".join(f"<parameter={k}>\n{value}\n</parameter>\n" for k, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def replies_to(dialect, pieces):
    thought = CHANNELS if dialect == HARMONY else ThoughtTags(("<think>",), ("</think>",))
    schemas = {"f": json.dumps({"properties": TYPES})}
    parser = AnswerParser(ChatFormat(dialect, thought, {}, None), ThoughtState.OPTIONAL, schemas)
    replies = [GenerateReply() for _ in pieces]
    for at, piece in enumerate(pieces):
        parser.push(piece, at == len(pieces) - 1, replies[at])
    return replies


def read(dialect, pieces):
    replies = replies_to(dialect, pieces)
    calls = [(call.name, call.arguments) for reply in replies for call in reply.tool_calls]
    return "".join(reply.text for reply in replies), calls


@pytest.mark.parametrize(
    ("dialect", "written", "text", "calls"),
    [
        (HERMES, f"Let me see.\n{CALL}\n{CALL}\n", "Let me see.", [READ, READ]),
        (HERMES, CALL.removesuffix("</tool_call>"), "", [READ]),
        (HERMES, f"<think>\nPerhaps {CALL}\n</think>\n\nNo.", "No.", []),
        (HERMES, '<tool_call>{"arguments":{"a":[]},"name":"f"}', "", [("f", '{"a": []}')]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        (HERMES, CALL.replace('"</tool_call>"', '"1\n2"'), "", [("f", r'{"a": "1\n2"}')]),
        (HERMES, f"<tool_call> oops\n{CALL}", "<tool_call> oops", [READ]),
        (HERMES, f"First\n{CALL}\n\nThen", "First\nThen", [READ]),
        (HERMES, "a <tool b ", None, []),
        (HERMES, CALL.replace('"f"', '"unknown"'), None, []),
        (HERMES, '<tool_call>{"name": "f", "argu', None, []),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', None, []),
        *(
            (HERMES, CALL.replace('"</tool_call>"', wrong), None, [])
            for wrong in ("NaN", "1e999", "[1,]", r'"\ud800"', r'"\x"', "[" * 99 + "]" * 99)
        ),
        (
            QWEN_XML,
            f"So.\n{xml(text=chr(34))}\n{xml()}",
            "So.",
            [("f", r'{"text": "\""}'), ("f", "{}")],
        ),
        (QWEN_XML, xml("unknown"), None, []),
        (QWEN_XML, xml(text="cut").partition("</")[0], None, []),
        (QWEN_XML, xml(text="a").replace("<parameter=", "<argument="), None, []),
        (GLM, "<tool_call>f</tool_call>", "", [("f", "{}")]),
        (LLAMA, ' {"name": "f", "parameters": {"a": 1}}', "", [("f", '{"a": 1}')]),
        (LLAMA, '{"name": "Ann"}', None, []),
        (LLAMA, '{"age": 7}', None, []),
        (LLAMA, '{"id": 7, "name": "f"}', None, []),
        (LLAMA, 'So {"name": "f", "parameters": {}}', None, []),
        (
            HARMONY,
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant<|channel|>"
            'commentary to=functions.f <|constrain|>json<|message|>{"a":1}',
            "One moment.",
            [("f", '{"a": 1}')],
        ),
        (HARMONY, "Words with no header", None, []),
    ],
    ids=lambda value: str(getattr(value, "name", value))[:30],
)
def test_calls_are_taken_out_and_anything_else_stays_text(dialect, written, text, calls):
    expected = written if text is None else text, calls
    assert read(dialect, [written]) == read(dialect, list(written)) == expected


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "", ""),
        ("text", "  a > b\n\n", "  a > b\n\n"),
        ("text", "None", "None"),
        ("optional", "12", "12"),
        ("optional", "None", None),
        ("optional", "None of these", "None of these"),
        ("other", "12", 12),
        ("other", "True", True),
        ("other", '[1, "a"]', [1, "a"]),
        ("other", "NaN", "NaN"),
        ("other", "[1,\u00a02]", [1, 2]),
        ("unlisted", "plain words", "plain words"),
        ("loop", "1", 1),
    ],
)
def test_an_argument_in_xml_takes_its_type_from_the_schema(key, written, value):
    assert read(QWEN_XML, [*xml(**{key: written})]) == ("", [("f", json.dumps({key: value}))])


@given(st.data())
def test_any_text_is_read_alike_in_any_pieces_and_only_sound_json_is_sent(data):
    dialect = data.draw(st.sampled_from(DIALECTS))
    bodies = {"NAME": "f", "JSON": '{"a": [1]}', "OBJECT": '{"name": "f", "arguments": {"a": [1]}}'}
    if tags := dialect.parameter_tags:
        bodies["PARAMETERS"] = f"{tags.before_key}text{''.join(tags.after_key)}a{tags.after_value}"
    parts = [*dialect.before, *dialect.call, *dialect.between, *dialect.call, *dialect.after]
    text = "".join(bodies.get(part.name, "") if hasattr(part, "name") else part for part in parts)
    noise = st.sampled_from([*sorted(dialect.tags), "<think>", "</think>", *'"\\{}[],: \na'])
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + data.draw(noise) + text[at + data.draw(st.integers(0, 2)) :]
    assert read(dialect, [*text, ""]) == read(dialect, [text])
    sent = {}
    for delta in (d for reply in replies_to(dialect, [*text, ""]) for d in reply.tool_call_deltas):
        sent[delta.index] = sent.get(delta.index, "") + delta.arguments
        assert isinstance(from_json(sent[delta.index], allow_partial=True), dict)
    assert {arguments for _, arguments in read(dialect, [text])[1]} <= {*sent.values()}


@pytest.mark.parametrize(
    ("dialect", "start", "unit"),
    [
        (HERMES, "", " "),
        (HERMES, "<think>", "</thin"),
        (HERMES, "", "<tool_call>{"),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "', "</tool_call>"),
        (QWEN_XML, "<tool_call><function=f><parameter=other>", "</param"),
        (LLAMA, '{"name": "', "a"),
        (HARMONY, "<|channel|>", "<|mess"),
    ],
    ids=lambda value: str(getattr(value, "name", value))[:20],
)
def test_the_text_that_is_searched_does_not_grow_with_the_answer(monkeypatch, dialect, start, unit):
    unread, feed = [], Scanner.feed
    monkeypatch.setattr(
        Scanner, "feed", lambda own, *given: feed(own, *given) or unread.append(len(own._text))
    )
    read(dialect, [*start, *[unit] * 300])
    assert max(unread) < 30


def test_a_tag_that_is_only_spelt_out_is_text(model_of):
    model, tools = model_of("qwen3"), [Tool(name="f")]
    encode, call = model.tokenizer.encode, '<tool_call>{"name": "f"}</tool_call>'
    tokens = [
        *encode("<think>"),
        *model.spelt("a</think>b"),
        *encode("</think>"),
        *model.spelt(call),
    ]
    _, whole = model.replies(tokens, ThoughtState.OPTIONAL, tools=tools, stop=["<tool!"])
    assert (whole.reasoning, whole.text, len(whole.tool_calls)) == ("a</think>b", call, 0)
    assert whole.usage.reasoning_tokens == len("a</think>b") + 2
    _, whole = model.replies(encode(f"So{call}"), ThoughtState.NONE, tools=tools, stop=["_call>!"])
    assert (whole.text, len(whole.tool_calls)) == ("So", 1)
