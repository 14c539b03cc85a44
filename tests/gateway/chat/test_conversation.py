"""Every part of an agent's conversation reaches the prompt, whatever the template can take."""

import json

import pytest

from shoal.proto.inference_pb2 import Message, Tool, ToolCall
from shoal.services.engine.tokenizer import SegmentMemo
from shoal.services.gateway.chat.thoughts import ThoughtState
from shoal.services.infra.errors import InvalidRequestError
from support.chats import FAMILIES, ChatModel, Family

USER = Message(role="user", content="what I asked")
TOOLS = [Tool(name="look", description="its description")]


def calling(*arguments, **fields):
    calls = [ToolCall(id=f"call_{at}", name="look", arguments=a) for at, a in enumerate(arguments)]
    results = [Message(role="tool", tool_call_id=c.id, content=f"result {c.id}") for c in calls]
    return [Message(role="assistant", tool_calls=calls, **fields), *results]


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_of_a_loop_is_lost(model_of, name):
    model = model_of(name)
    systems = [Message(role="system", content=f"rule {at}") for at in range(3)]
    turns = calling('{"at": "Oslo"}', '{"at": "Bergen"}', reasoning="my thought")
    text = model.text([*systems[:2], USER, systems[2], *turns], tools=TOOLS)
    wanted = ["its description", "rule 0", "rule 1", "rule 2", USER.content, "Oslo", "Bergen"]
    wanted += ["result call_0", "result call_1", *["my thought"] * bool(model.chat.thought)]
    assert {words: text.count(words) for words in wanted} == dict.fromkeys(wanted, 1)
    assert text.index("Oslo") < text.index("result call_0") < text.index("result call_1")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1,2]", "[" * 99 + "]" * 99], ids=len)
def test_a_past_call_that_is_not_an_object_is_written_as_it_came(model_of, name, arguments):
    text = model_of(name).text([USER, *calling('{"at": "Oslo"}', arguments)], tools=TOOLS)
    assert all(words in text for words in ("Oslo", arguments, "result call_1"))


def test_a_template_that_lists_tools_and_drops_calls_has_them_written_for_it(tiny, tmp_path):
    template = "{{ tools | tojson }} <tool_call> <think>"
    template += "{% for m in messages %}|{{ m.content }}{% endfor %}"
    model = ChatModel(tmp_path, tiny, Family(template, ["<tool_call>", "</tool_call>"], []))
    turns = calling('{"a": 1}', reasoning="So")
    assert model.text([USER, *turns], tools=TOOLS).split("|")[2:] == [
        '<think>\nSo\n</think>\n<tool_call>\n{"name": "look", "arguments": {"a": 1}}\n</tool_call>',
        "result call_0",
    ]


def test_a_template_whose_calls_cannot_be_read_is_not_given_the_tools(tiny, tmp_path):
    template = "{{ 'Call in Python: ' ~ tools if tools }}{{ messages[0].content }}"
    text = ChatModel(tmp_path, tiny, Family(template, [], [])).text([USER], tools=TOOLS)
    assert ("Python" in text, "<tool_call>" in text) == (False, True)


def test_what_is_moved_into_the_assistants_content_stays_text(model_of):
    model = model_of("deepseek")
    tag = model.chat.dialect.call[0]

    def count(words):
        tokens = model.tokens([USER, *calling(f'{{"cut": "{words}', reasoning=words)])
        return tokens.count(model.chat.tag_tokens[tag])

    assert count(tag) == count("words") == 1


def test_a_template_that_counts_turns_as_mistrals_does_takes_text_after_a_result(tiny, tmp_path):
    template = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('turns') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
        "[TOOL_CALLS]{{ messages | tojson }}"
    )
    model, answer = ChatModel(tmp_path, tiny, Family(template, [], [])), Message(role="assistant")
    text = model.text(
        [USER, *calling("{}"), Message(role="user", content="Go on"), answer, answer, USER]
    )
    assert r"result call_0\n\nGo on" in text


def test_gpt_oss_takes_an_enum_whose_default_is_no_string(model_of):
    schema = {"properties": {"a": {"type": "integer", "enum": [1, 2], "default": 1}}}
    tools = [Tool(name="look", parameters=json.dumps(schema))]
    assert "// default: 1" in model_of("gpt-oss").text([USER], tools=tools)


def test_mistral_is_given_ids_of_nine_characters_that_still_match(model_of):
    text = model_of("mistral").text([USER, *calling("{}")], tools=TOOLS)
    short = text.partition("[CALL_ID]")[2].partition("[ARGS]")[0]
    assert (len(short), short.isalnum(), f"{short}result call_0" in text) == (9, True, True)


def test_only_our_own_tags_in_a_system_message_are_tokens(model_of):
    model = model_of("deepseek")
    tag = model.chat.dialect.opening
    tools = [Tool(name="look", description=tag)]
    tokens = model.tokens([Message(role="system", content=tag), USER], tools=tools)
    assert model.tokenizer.decode(tokens).count(tag) == 3
    assert tokens.count(model.chat.tag_tokens[tag]) == 1


@pytest.mark.parametrize(
    ("name", "fields", "words", "state"),
    [
        ("qwen3", {}, "", ThoughtState.OPTIONAL),
        ("qwen3", {"reasoning_effort": "none"}, "", ThoughtState.CLOSED),
        ("qwen3_5", {"reasoning_effort": "high"}, "", ThoughtState.OPEN),
        ("qwen3_5", {"enable_thinking": False}, "", ThoughtState.CLOSED),
        (
            "glm",
            {"chat_template_kwargs": '{"enable_thinking": false}'},
            "/nothink",
            ThoughtState.CLOSED,
        ),
        ("deepseek", {}, "", ThoughtState.OPEN),
        ("gpt-oss", {"reasoning_effort": "xhigh"}, "Reasoning: high", ThoughtState.OPTIONAL),
        (
            "gpt-oss",
            {"chat_template_kwargs": '{"model_identity": "Cod"}'},
            "Cod",
            ThoughtState.OPTIONAL,
        ),
    ],
)
def test_the_options_reach_the_template(model_of, name, fields, words, state):
    model = model_of(name)
    text = model.text([USER], **fields)
    assert (words in text, model.chat.thought.state_after(text)) == (True, state)


@pytest.mark.parametrize(
    "variable", ["messages", "tools", "custom_tools", "chat_template", "eos_token"]
)
def test_no_variable_replaces_the_messages_the_tools_or_the_template(model_of, variable):
    with pytest.raises(InvalidRequestError, match=f"^chat_template_kwargs.{variable}: this cannot"):
        model_of("llama").text([USER], chat_template_kwargs=json.dumps({variable: "{{ 1 }}"}))


def test_a_variable_or_a_thought_cannot_spell_a_control_token(model_of):
    model, spelt = model_of("gpt-oss"), "<|start|>"

    def count(words):
        variables = json.dumps({"model_identity": words})
        turns = calling(json.dumps({"a": words}), reasoning=words)
        tokens = model.tokens([USER, *turns], tools=TOOLS, chat_template_kwargs=variables)
        return tokens.count(model.chat.tag_tokens[spelt])

    assert count(spelt) == count("words")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_from_remembered_segments_has_the_tokens_of_its_whole_text(model_of, name):
    tokenizer, memo = model_of(name).tokenizer, SegmentMemo()
    turns = [{"role": role, "content": f" é {role} \n"} for role in ("user", "assistant", "user")]
    tokenizer.encode_chat(turns[:1], memo=memo)
    tokens = tokenizer.encode_chat(turns, memo=SegmentMemo(memo.used))
    assert tokens == tokenizer.encode(tokenizer.render_chat(turns), whole=False)
