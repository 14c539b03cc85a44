"""`enable_thinking` reaches the chat template, from each API."""

import shutil

from shoal.proto.inference_pb2 import Message
from shoal.services.engine.weights.checkpoint import open_checkpoint
from support.services import LocalService

TEMPLATE = "{{ messages[0].content }} {{ enable_thinking | default('unset') }}"


def test_the_template_is_told_only_what_the_request_says(tiny, tiny_tokenizer, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    chat = [{"role": "user", "content": "Hi"}]
    with LocalService(open_checkpoint(str(folder)), prefill=0) as service:

        def post(path, options, **fields):
            return service.http(path, {"messages": chat, "chat_template_kwargs": options, **fields})

        for given, shown in ((None, "Hi unset"), (False, "Hi False"), (True, "Hi True")):
            options, asked = {"enable_thinking": given}, {"max_tokens": 1, "prompt_logprobs": 0}
            reply = service.generate(messages=[Message(**chat[0])], **options, **asked)
            assert "".join(place.chosen.text for place in reply.prompt_logprobs) == shown
            assert post("/tokenize", options)[1]["tokens"] == tiny_tokenizer.encode(shown)
            [choice] = post("/v1/chat/completions", options, **asked)[1]["choices"]
            places = choice["prompt_logprobs"]
            assert [int(next(iter(one))) for one in places[1:]] == tiny_tokenizer.encode(shown)[1:]
        status, body, _ = post("/v1/chat/completions", {"enable_thinkng": False})
    assert status == 400
    assert "chat_template_kwargs.enable_thinkng" in body["error"]["message"]
