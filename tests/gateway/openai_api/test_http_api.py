"""The HTTP routes, through the real OpenAI client where it can say what is to be tested."""

import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from support.models import MODEL
from support.services import LocalService, openai_client, wait_until

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"prompt": "1, 2, 3,", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}


def chat(**message):
    return {"messages": [{"role": "user", "content": "a"} | message]}


@pytest.fixture
def client(service):
    with openai_client(service) as opened:
        yield opened


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [MODEL]


def test_a_chat_completion(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": FRANCE[0]["content"]}]}]
    reply = client.chat.completions.create(model=MODEL, messages=parts, temperature=0)
    assert reply.object == "chat.completion"
    assert reply.choices[0].message.content == "The capital of France is Paris."
    assert reply.choices[0].finish_reason == "stop"
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (37, 45)
    assert reply.shoal["recipe"] == "exact"


def test_a_streamed_chat_sends_the_role_with_the_first_token_and_usage_last(client):
    options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    *chunks, last = client.chat.completions.create(model=MODEL, messages=FRANCE, **options)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert (deltas[0].role, deltas[0].content) == ("assistant", "The")
    assert "".join(delta.content for delta in deltas) == "The capital of France is Paris."
    assert {chunk.object for chunk in [*chunks, last]} == {"chat.completion.chunk"}
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert (last.choices, last.usage.completion_tokens) == ([], 8)


def test_a_completion_takes_text_or_token_ids(client, tokenizer):
    text = "1, 2, 3, 4, 5,"
    for prompt in (text, [text], tokenizer.encode(text), [tokenizer.encode(text)]):
        reply = client.completions.create(model=MODEL, prompt=prompt, temperature=0, stop=", 7")
        assert (reply.object, reply.choices[0].text) == ("text_completion", " 6")


def test_the_recipe_is_an_extra_field(client):
    extras = {"recipe": "fast", "cache_salt": "mine"}
    reply = client.completions.create(
        model=MODEL, prompt=" a" * 400, max_tokens=1, extra_body=extras
    )
    assert (reply.shoal["recipe"], reply.shoal["filled_tokens"] > 0) == ("fast", True)


def test_nulls_and_neutral_values_are_accepted(service):
    neutral = {"stop": None, "n": 1, "logprobs": None, "repetition_penalty": 1.0, "user": "me"}
    neutral |= {"top_k": 40.0, "logits_processors": []}
    status, body, _ = service.http("/v1/completions", {"prompt": "a", "max_tokens": 1, **neutral})
    assert (status, body["usage"]["completion_tokens"]) == (200, 1)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("completions", b"{", 400, "body: Invalid JSON"),
        ("completions", b"[" * 100_000, 400, "body: 100000 levels of nesting; the limit is 64"),
        ("completions", b'{"prompt": "\\ud800"}', 400, "body: Invalid JSON"),
        ("completions", {}, 400, "prompt: field required"),
        ("completions", {"prompt": ""}, 400, "prompt: it is empty"),
        ("completions", {"prompt": "", "stream": True}, 400, "prompt: it is empty"),
        ("completions", {"prompt": ["a", 1]}, 400, "prompt: must be a string, a list"),
        ("completions", {"prompt": ["a", ""]}, 400, "prompt.1: it is empty"),
        ("completions", {"prompt": [2**70]}, 400, "prompt: Value out of range"),
        ("completions", {"prompt": "a", "max_completion_tokens": 0}, 400, "max_completion_tokens:"),
        ("completions", {"prompt": "a", "max_tokens": "5"}, 400, "max_tokens: input should be"),
        ("completions", {"prompt": "a", "seed": 2**70}, 400, "seed:"),
        ("completions", {"prompt": "a", "best_of": 3}, 400, "best_of: this field is not supported"),
        (
            "completions",
            {"prompt": "a", "top_kk": 1},
            400,
            "top_kk: this field is not supported; did",
        ),
        ("completions", {"prompt": "a", "recipe": "x"}, 400, "recipe: unknown recipe 'x'"),
        ("completions", {"prompt": "a", "model": "x"}, 404, "model: unknown model 'x'"),
        ("chat/completions", {"messages": []}, 400, "messages:"),
        ("chat/completions", {"messages": [{"role": "user"}]}, 400, "messages.0.content:"),
        ("chat/completions", chat(content=""), 400, "messages: their content is empty"),
        ("chat/completions", chat(content=None), 400, "messages.0.content: must be a string"),
        ("chat/completions", chat(tool_calls=[{}]), 400, "messages.0.tool_calls.0.function: field"),
        ("embeddings", {}, 404, "POST '/v1/embeddings': Not Found"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_named(service, path, body, status, cause):
    answered, reply, _ = service.http(f"/v1/{path}", body)
    assert (answered, reply["error"]["message"][: len(cause)]) == (status, cause)


def test_a_huge_body_is_refused(client):
    with pytest.raises(openai.APIStatusError, match="over the limit of 16 MiB") as caught:
        client.completions.create(model=MODEL, prompt="x" * (17 * 2**20))
    assert caught.value.status_code == 413


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_the_worker(service, client, stream):
    if stream:
        with client.completions.create(model=MODEL, stream=True, **ENDLESS) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(model=MODEL, timeout=1, **ENDLESS)
    wait_until(lambda: not service.workers("decode")[0]["pinned_blocks"], timeout_s=10)


def test_a_full_queue_a_passed_deadline_and_a_failed_stream(tiny, slow_steps):
    limits = {"max_requests": 1, "request_timeout_s": 2, "speculative_tokens": 0}
    with LocalService(tiny, prefill=0, **limits) as service:
        completions = openai_client(service).completions
        chunks = completions.create(model="", stream=True, **ENDLESS)
        status, _, headers = service.http("/v1/completions", {"prompt": "a"})
        assert (status, headers["Retry-After"]) == (429, "1")
        with pytest.raises(openai.APIError, match="the deadline passed"):
            list(chunks)
        service.wait_for_rest()
        with pytest.raises(openai.APIStatusError) as caught:
            completions.create(model="", **ENDLESS)
        assert caught.value.status_code == 504


@pytest.mark.parametrize(
    "sent",
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Encoding: gzip\r\n"
        b"Content-Length: 8\r\n\r\nnot gzip",
    ],
    ids=["grpc on the wrong port", "a body that is not as declared"],
)
def test_malformed_http_is_refused_without_a_traceback(service, caplog, sent):
    with socket.create_connection(("127.0.0.1", service.http_port), timeout=30) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").readline().split()[1] == b"400"
    assert service.http("/health")[0] == 200
    assert not [record for record in caplog.records if record.exc_info]


def test_stopping_tells_every_open_request_so(tiny, slow_steps):
    endless = {"prompt": "1, 2, 3,", "max_tokens": 2000, "ignore_eos": True}
    with (
        LocalService(tiny, prefill=0, speculative_tokens=0) as service,
        ThreadPoolExecutor(1) as pool,
    ):
        whole = pool.submit(service.http, "/v1/completions", endless)
        chunks = openai_client(service).completions.create(model="", stream=True, **ENDLESS)
        call = service.stream(**endless)
        wait_until(lambda: service.workers()[0]["running_requests"] == 3)
        service.stop("gateway")
        assert whole.result()[0] == 503
        with pytest.raises(openai.APIError, match="the service is stopping"):
            list(chunks)
        with pytest.raises(grpc.RpcError, match="the service is stopping"):
            list(call)
