"""What a stream sends of a call that proves malformed, or of a thought that is not shown."""

from types import SimpleNamespace

from shoal.proto.inference_pb2 import GenerateReply, Tool, Usage
from shoal.services.gateway.chat.thoughts import ThoughtState
from shoal.services.gateway.messages_api.bodies import MessagesBody
from shoal.services.gateway.messages_api.replies import MessageWriter
from shoal.services.gateway.responses_api.bodies import ResponsesBody
from shoal.services.gateway.responses_api.replies import ResponseWriter

BROKEN = '<tool_call>{"name": "f", "arguments": {"a": oops}}</tool_call>'
SOUND = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'


def test_its_block_is_closed_and_the_whole_answer_has_it_as_text(model_of):
    model, call = model_of("qwen2_5"), SimpleNamespace(usage=Usage(), cached_tokens=0)
    tokens = model.tokenizer.encode(BROKEN + SOUND)
    replies, _ = model.replies(tokens, ThoughtState.NONE, tools=[Tool(name="f")])

    writer = ResponseWriter("model", ResponsesBody(), call)
    events = [event for reply in replies for event in writer.events(reply)]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["status"] for item in done] == ["incomplete", "completed", "completed"]
    assert writer.response(replies[-1])["output"] == done[1:]
    assert (done[1]["content"][0]["text"], done[2]["arguments"]) == (BROKEN, '{"a": 1}')

    body = MessagesBody(messages=[{"role": "user", "content": "a"}], max_tokens=99)
    writer = MessageWriter("model", body, call)
    events = [event for reply in replies for event in writer.events(reply)]
    starts = [event for event in events if event["type"] == "content_block_start"]
    assert [(one["index"], one["content_block"]["type"]) for one in starts] == [
        (0, "text"),
        (1, "tool_use"),
    ]
    text, use = writer.message(replies[-1])["content"]
    assert (text["text"], use["input"]) == (BROKEN, {"a": 1})


def test_a_thought_that_is_not_shown_keeps_a_messages_stream_alive():
    body = MessagesBody(messages=[{"role": "user", "content": "a"}], max_tokens=99)
    writer = MessageWriter("model", body, SimpleNamespace(usage=Usage(), cached_tokens=0))
    events = [writer.events(GenerateReply(reasoning="Hm")) for _ in range(2)]
    assert [event["type"] for [event] in events] == ["message_start", "ping"]
