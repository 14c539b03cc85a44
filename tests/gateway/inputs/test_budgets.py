"""A request that is within the stated sizes, and still costly, hurts only itself."""

import gc
import json
import re
import shutil
from functools import cache
from pathlib import Path
from weakref import ref

import psutil
import pytest

from shoal.proto.inference_pb2 import GenerateRequest, TokenizeRequest
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.gateway.admission import sweeper
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.thoughts import ThoughtState
from shoal.services.gateway.inputs.grammars import grammar_of
from shoal.services.gateway.openai_api.bodies import ChatBody
from shoal.services.infra.errors import InvalidRequestError
from shoal.services.infra.sandbox.processes import Child
from shoal.services.workers.decode import grammar, masks
from support.models import ANSWER, TINY_VOCABULARY, TOKENS
from support.processes import alive, facts, user_s
from support.services import LocalService, failure_of, tokens_of, wait_until

USER = {"role": "user", "content": "a"}
LINKS = {f"{at}": {"$ref": f"#/$defs/{at + 1}"} for at in range(5000)}
CHAIN = {"$ref": "#/$defs/0", "$defs": LINKS | {"5000": {"type": "string"}}}
HUGE = "<|im_end|>" + "1" * 10**6
# Too many messages for a thread, and few enough tokens for the context.
LONG_CHAT = [{"role": role, "content": "é"} for role in ("user", "assistant") * 140]


def sandboxes(fact=user_s):
    """Returns a fact about each fork server of this process, and each process that they forked."""
    commands = facts(psutil.Process().children(recursive=True), psutil.Process.cmdline)
    return facts((one for one, words in commands.items() if "fork_server" in " ".join(words)), fact)


@cache
def masker_of(folder):
    return masks.Masker((folder / "tokenizer.json").read_bytes(), TINY_VOCABULARY, [2])


def lark_of(request, tokenizer):
    return grammar_of(request, ChatFormat.of(tokenizer), ThoughtState.NONE, [2], 100).lark


def refusal_of(service, **fields):
    status, body, _ = service.http("/v1/chat/completions", {"messages": [USER], **fields})
    assert status == 400
    return body["error"]["message"]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("guided_json", CHAIN, "compiling it takes more than its budget of 1 s"),
        ("guided_regex", "a?" * 130_000, "compiling it takes more than its budget of 1 s"),
        ("guided_regex", "(.*a.{30}|.*e.{30}){20}", "cannot be enforced: it is too complex; use"),
        ("guided_regex", r"[^\s\S]", "cannot be enforced: no text matches it"),
    ],
    ids=["a chain of references", "optional parts", "many states", "no match"],
)
def test_a_costly_grammar_is_refused_in_plain_words_and_a_stream_goes_on(
    small, expected, field, value, cause
):
    stream = small.stream(token_ids=TOKENS[:9], max_tokens=100, ignore_eos=True)
    first = next(stream)
    assert refusal_of(small, **{field: value}, seed=1).startswith(f"{field}: {cause}")
    *replies, last = [first, *stream]
    assert (tokens_of(replies)[:8], last.report.retries) == (expected(TOKENS[:9]), 0)


def test_compiling_ends_when_the_client_leaves(small, monkeypatch):
    monkeypatch.setattr(grammar, "_CPU_S", 120)
    monkeypatch.setattr(grammar, "_MEMORY_BYTES", 2**32)
    small.generate(messages=LONG_CHAT, regex="a")  # starts the fork servers, which stay
    before = sandboxes()

    def busy():
        return [one for one, cpu_s in sandboxes().items() if cpu_s > before.get(one, 0) + 0.2]

    call = small.stream(prompt="a", regex="a?" * 130_000)
    wait_until(busy)
    compiling = busy()
    call.cancel()
    wait_until(lambda: not alive(compiling), timeout_s=10)


@pytest.mark.parametrize(
    ("kind", "least", "most", "inside", "outside"),
    [
        ("integer", -(2**63), 2**63 - 1, -9 * 10**18, 2**63),
        ("integer", 0, 2**64 - 1, 9 * 10**18, 2**64),
        ("integer", 1 - 10**18, 10**18 - 1, 9 * 10**17, 10**18),  # which are not doubles
        ("number", -3.4028235e38, 3.4028235e38, -12.5, 10**39),
    ],
)
def test_the_bounds_of_machine_types_are_kept(
    tiny, tiny_tokenizer, kind, least, most, inside, outside
):
    properties = {"enum": {"type": kind, "minimum": least, "maximum": most}}
    request = GenerateRequest(json_schema=json.dumps({"properties": properties}))
    lark = lark_of(request, tiny_tokenizer)
    masker = masker_of(tiny.folder)
    masker.begin(lark, "schema", None)
    masker.advance(tiny_tokenizer.encode(json.dumps({"enum": inside})))
    masker.begin(lark, "schema", None)
    with pytest.raises(InvalidRequestError):
        masker.advance(tiny_tokenizer.encode(json.dumps({"enum": outside})))


def test_a_constant_is_not_taken_for_a_bound(tiny_tokenizer):
    request = GenerateRequest(json_schema='{"const": {"maximum": 1e+30}}')
    assert '{"maximum": 1e+30}' in lark_of(request, tiny_tokenizer)


def test_a_grammar_is_compiled_once_for_each_scope(tiny, tiny_tokenizer, monkeypatch):
    masker, compiled, real = masker_of(tiny.folder), [], masks.LLMatcher

    class Counting:
        grammar_from_lark = real.grammar_from_lark

        def __new__(cls, *given, **named):
            compiled.append(scope)
            return real(*given, **named)

    monkeypatch.setattr(masks, "LLMatcher", Counting)
    firsts = set()
    for scope in (b"one", b"one", b"other", b"one"):
        firsts.add(masker.begin('start: "ab"', "regex", scope))
        masker.advance(tiny_tokenizer.encode("a"))
    assert (compiled, len(firsts)) == ([b"one", b"other"], 1)


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ({"name": HUGE}, "name"),
        ({"role": "tool", "tool_call_id": HUGE}, "tool_call_id"),
        ({"tool_calls": [{"id": HUGE, "function": {"name": "f"}}]}, "tool_calls.0"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_every_text_that_the_template_is_given_counts_toward_the_length(small, message, field):
    refusal = refusal_of(small, messages=[USER, USER | message])
    assert re.match(rf"messages: \d+ characters are too many; .*; messages.1.{field} has", refusal)


def test_tools_count_toward_the_length(small):
    refusal = refusal_of(small, tools=[{"function": {"name": "f", "description": "1" * 200_000}}])
    assert re.match(r"messages: \d+ characters are too many; .*; tools.0 has", refusal)


def test_a_prompt_is_the_same_from_a_sandbox(small, tiny_tokenizer, expected, monkeypatch):
    tokens = tiny_tokenizer.encode_chat(LONG_CHAT)
    monkeypatch.setattr(type(tiny_tokenizer), "encode_chat", None)  # but only in this process
    assert small.stub.Tokenize(TokenizeRequest(messages=LONG_CHAT)).token_ids == tokens
    assert small.generate(messages=LONG_CHAT, **ANSWER).token_ids == expected(tokens)


def test_a_template_that_a_request_makes_slow_is_stopped(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    loops = "{% for a in messages %}{% for b in messages %}{% for c in messages %}"
    (folder / "chat_template.jinja").write_text(loops + "{% endfor %}" * 3 + "Hello")
    with LocalService(open_checkpoint(str(folder)), prefill=0) as service:
        refusal = refusal_of(service, messages=[USER] * 8000)
        assert refusal.startswith("messages: rendering and tokenising it takes more than its")
        assert service.generate(messages=[USER], **ANSWER).token_ids


def test_sandboxes_are_without_torch(small):
    small.generate(messages=LONG_CHAT, regex="a")
    libraries = sandboxes(lambda process: Path(f"/proc/{process.pid}/maps").read_text())
    assert len(libraries) > 2  # the gateway's fork server, the worker's, and a child
    assert not any("libtorch" in one for one in libraries.values())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (GenerateRequest(messages=[{}]).SerializeToString() * 4_000_000, "parsing it takes more"),
        (b"\xff", "it is not a valid GenerateRequest"),
    ],
    ids=["millions of messages", "not protobuf"],
)
def test_a_grpc_request_that_cannot_be_parsed_cheaply_is_refused(small, data, cause):
    call = small.channel.unary_unary("/shoal.v1.Inference/Generate")
    code, details = failure_of(call, request=data)
    assert (code, details.startswith(f"request: {cause}")) == ("INVALID_ARGUMENT", True)


def test_a_large_body_that_was_refused_is_freed(small, monkeypatch):
    bodies, real = [], ChatBody.request
    monkeypatch.setattr(ChatBody, "request", lambda one: bodies.append(ref(one)) or real(one))
    monkeypatch.setattr(sweeper, "_WORTH_SWEEPING_BYTES", len(HUGE))
    gc.disable()
    try:
        refusal_of(small, messages=[USER | {"name": HUGE}])
        wait_until(lambda: bodies[0]() is None)
    finally:
        gc.enable()


def test_one_sandbox_serves_one_answer_after_another(small, monkeypatch):
    children, real = [], Child.run
    monkeypatch.setattr(Child, "run", lambda *given: children.append(given[0]) or real(*given))
    for _ in range(3):
        small.generate(prompt="a", regex="a")
        small.wait_for_rest()
    assert len(set(children)) == 1
