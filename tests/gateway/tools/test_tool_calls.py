"""Each way of writing a call, and of telling a model about tools."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.proto.inference_pb2 import Message, Tool, ToolCall
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.gateway.tools.call_parser import ToolCallParser
from shoal.services.gateway.tools.dialects import ToolDialect
from support.services import LocalService

TAGGED, BARE = ToolDialect(False), ToolDialect(True, "", "", "parameters")
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>"}}\n</tool_call>'
READ = ("f", '{"a": "</tool_call>"}')
TURNS = "{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
TYPES = {
    "text": {"type": "string"},
    "optional": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "other": {"type": ["integer", "boolean", "array"]},
}


def xml(name="f", **values):
    inside = "".join(f"<parameter={k}>\n{value}\n</parameter>\n" for k, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def read(dialect, pieces):
    reader = ToolCallParser(dialect, {"f": json.dumps({"properties": TYPES})})
    results = [reader.push(piece, at == len(pieces) - 1) for at, piece in enumerate(pieces)]
    calls = [(call.name, call.arguments) for _, calls in results for call in calls]
    return "".join(text for text, _ in results), calls


@pytest.mark.parametrize(
    ("dialect", "written", "text", "calls"),
    [
        (TAGGED, f"Let me see.\n{CALL}\n{CALL}\n", "Let me see.", [READ, READ]),
        (TAGGED, CALL.removesuffix("</tool_call>"), "", [READ]),
        (TAGGED, "a <tool b ", None, []),
        (TAGGED, CALL.replace('"f"', '"unknown"'), None, []),
        (TAGGED, '<tool_call>{"name": "f", "argu', None, []),
        (
            TAGGED,
            f"So.\n{xml(text=chr(34))}\n{xml()}",
            "So.",
            [("f", r'{"text": "\""}'), ("f", "{}")],
        ),
        (TAGGED, xml("unknown"), None, []),
        (TAGGED, xml(text="cut").partition("</")[0], None, []),
        (TAGGED, xml(text="a").replace("<parameter=", "<argument="), None, []),
        (BARE, ' {"name": "f", "parameters": {"a": 1}}', "", [("f", '{"a": 1}')]),
        (BARE, '{"name": "Ann"}', None, []),
        (BARE, 'So {"name": "f", "parameters": {}}', None, []),
    ],
)
def test_calls_are_taken_out_and_anything_else_stays_text(dialect, written, text, calls):
    expected = written if text is None else text, calls
    assert read(dialect, [written]) == read(dialect, list(written)) == expected


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "  a > b\n\n", "  a > b\n\n"),
        ("text", "None", "None"),
        ("optional", "12", "12"),
        ("optional", "None", None),
        ("other", "12", 12),
        ("other", "True", True),
        ("other", '[1, "a"]', [1, "a"]),
        ("unlisted", "plain words", "plain words"),
    ],
)
def test_an_argument_in_xml_takes_its_type_from_the_schema(key, written, value):
    assert read(TAGGED, [xml(**{key: written})]) == ("", [("f", json.dumps({key: value}))])


PIECES = CALL, *CALL.partition("\n"), xml(text="a"), "<function=", "<tool", '"', " ", "a"


@given(st.lists(st.sampled_from([*PIECES, "</tool_call>"])))
def test_what_is_read_does_not_depend_on_the_pieces(parts):
    text = "".join(parts)
    assert read(TAGGED, [*parts, ""]) == read(TAGGED, [*text, ""]) == read(TAGGED, [text])


@pytest.mark.parametrize("mark", ["<tool_call>", '"parameters"'])
def test_a_template_that_knows_tools_is_given_them_and_its_calls_are_read(tiny, tmp_path, mark):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    template = f"{{{{ tools | tojson }}}} Use {mark}. {TURNS}{{% endfor %}}"
    (folder / "chat_template.jinja").write_text(template)
    earlier = Message(role="assistant", tool_calls=[ToolCall(name="f", arguments='{"x": 1}')])
    fields = {"messages": [Message(role="user", content="Hi"), earlier], "tools": [Tool(name="f")]}
    with LocalService(open_checkpoint(str(folder)), prefill=0) as service:
        reply = service.generate(tool_name="f", prompt_logprobs=0, **fields)
    prompt = "".join(place.chosen.text for place in reply.prompt_logprobs)
    assert prompt.startswith('[{"type": "function", "function": {"name": "f"')
    assert '"arguments": {"x": 1}' in prompt
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", "{}")]


@pytest.mark.parametrize("arguments", ['{"city": "Os', "null", "[1,2]", "[" * 99 + "]" * 99])
@pytest.mark.parametrize("dialect", [TAGGED, ToolDialect(True), BARE])
def test_a_past_call_that_is_not_an_object_is_written_as_it_came(dialect, arguments):
    calls = [ToolCall(name="f", arguments="{}"), ToolCall(name="g", arguments=arguments)]
    [turn], _ = dialect.conversation([Message(role="assistant", tool_calls=calls)], [])
    assert "tool_calls" not in turn
    assert f'{{"name": "f", "{dialect.arguments}": {{}}}}' in turn["content"]
    assert f'{{"name": "g", "{dialect.arguments}": {arguments}}}' in turn["content"]


@pytest.mark.parametrize(("arguments", "written"), [('{"a": "b', '{"a": "b'), ([1], "[1]")])
def test_a_conversation_goes_on_after_a_malformed_call(small, arguments, written):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "That was malformed"}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}, result]}
    assert small.http("/v1/chat/completions", body | {"max_tokens": 1})[0] == 200
    tokens = small.http("/tokenize", body)[1]["tokens"]
    assert f'"arguments": {written}}}' in small.http("/detokenize", {"tokens": tokens})[1]["prompt"]
