"""Tokenizers with each family's chat template and tags, and a model that recites a script."""

import json
import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend
from transformers import AutoConfig, AutoModelForCausalLM

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.conversation import ConversationWriter
from shoal.services.gateway.outputs.answers import AnswerStream, ReplyCollector

END = 2  # <|im_end|>
_THINK, _CALL = ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]


def _deepseek(*names):
    return ["<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>" for name in names]


_DEEPSEEK = _deepseek(
    "tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end"
)
[_DEEPSEEK_END] = _deepseek("end of sentence")


def _own_template(calls, before="", after=""):
    """Returns a template of our own, for a format of which the test data has none."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        "{% if m.role != 'assistant' %}<|im_start|>{{ m.tool_call_id }}{{ m.content }}<|endoftext|>"
        "{% else %}{{ m.content }}{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}"
        + calls + "{% endfor %}" + after + "{% endif %}<|im_end|>{% endif %}{% endfor %}"
    )  # fmt: skip


_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"


@dataclass(frozen=True)
class Family:
    template: str  # a file's name in the test data, or the text
    visible: list[str]  # added tokens
    special: list[str]
    end: str = "<|im_end|>"  # of the assistant's turn


FAMILIES = {
    "qwen2_5": Family("qwen2_5.jinja", _CALL, []),
    "qwen3": Family("qwen3.jinja", _THINK + _CALL, []),
    "qwen3_5": Family("qwen3_5_think.jinja", _THINK + _CALL, []),
    "llama": Family(
        "llama3_1.jinja",
        [],
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        "<|eot_id|>",
    ),
    "glm": Family(
        "glm4moe.jinja",
        [*_THINK, *_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        ["<|user|>", "<|assistant|>", "<|observation|>", "<|system|>"],
        "<|observation|>",
    ),
    "deepseek": Family(
        "deepseekv3.jinja",
        [*_THINK, *_DEEPSEEK, *_deepseek("User", "Assistant")],
        [_DEEPSEEK_END],
        _DEEPSEEK_END,
    ),
    "gpt-oss": Family(
        "gptoss.jinja",
        [],
        [f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "call")],
        "<|call|>",
    ),
    "gemma": Family("gemma3.jinja", [], ["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>"),
    "mistral list": Family(
        _own_template(
            '{"name": "' + _NAME + '", "arguments": ' + _ARGUMENTS + '}{{ ", " if not loop.last }}',
            "[TOOL_CALLS][",
            "]",
        ),
        [],
        ["[TOOL_CALLS]"],
    ),
    "granite": Family(
        "{{ tools | tojson if tools }} Call with a JSON list, after <|tool_call|>"
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
        [],
        ["<|tool_call|>"],
    ),
    "mistral": Family(
        _own_template("[TOOL_CALLS]" + _NAME + "[CALL_ID]{{ c.id }}[ARGS]" + _ARGUMENTS),
        [],
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    ),
    "deepseek 3.1": Family(
        _own_template(
            _DEEPSEEK[1] + _NAME + _DEEPSEEK[2] + _ARGUMENTS + _DEEPSEEK[3],
            _DEEPSEEK[0],
            _DEEPSEEK[4],
        ),
        _DEEPSEEK,
        [],
    ),
}


def save_tokenizer(folder, tiny, template, visible=(), special=()):
    """Saves the tiny models' tokenizer with more tokens, and returns its back end."""
    backend = Backend.from_file(str(tiny.folder / "tokenizer.json"))
    backend.add_tokens([AddedToken(text, normalized=False) for text in visible])
    backend.add_special_tokens(list(special))
    backend.save(str(folder / "tokenizer.json"))
    config = json.loads((tiny.folder / "tokenizer_config.json").read_text())
    del config["added_tokens_decoder"]  # which would take the place of those
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    return backend


class ChatModel:
    """All of a family's model but its weights."""

    def __init__(self, folder, tiny, family):
        template = family.template
        if template.endswith(".jinja"):
            path = Path(os.environ.get("SHOAL_TEST_DATA", "")) / "templates" / template
            if not path.is_file():
                pytest.skip("the real chat templates are not at $SHOAL_TEST_DATA")
            template = path.read_text()
        self.backend = save_tokenizer(folder, tiny, template, family.visible, family.special)
        self.tokenizer = Tokenizer(folder)
        self.chat = ChatFormat.of(self.tokenizer)
        self.end = self.tokenizer.added_token(family.end)

    def tokens(self, messages, **fields):
        request = GenerateRequest(messages=messages, **fields)
        written = ConversationWriter(self.chat, self.tokenizer).write(request.messages, request)
        return self.tokenizer.encode_chat(written.turns, written.tools, options=written.options)

    def text(self, messages, **fields):
        return self.tokenizer.decode(self.tokens(messages, **fields), special=True)

    def spelt(self, text):
        """Returns tokens that spell the text, with no added token among them."""
        return [token for char in text for token in self.tokenizer.encode(char)]

    def replies(self, tokens, state, reason="stop", **fields):
        """Returns the replies to an answer of these tokens, and the whole answer."""
        request, collector = GenerateRequest(**fields), ReplyCollector()
        stream = AnswerStream(request, 0, [], self.tokenizer, self.chat, state)
        replies = [stream.reply_to(pb.Token(id=token)) for token in tokens]
        replies.append(stream.reply_to(pb.Token(id=END, finish_reason=reason)))
        for reply in replies:
            collector.add(reply)
        [whole] = collector.answers()
        whole.usage.reasoning_tokens = stream.reasoning_tokens
        return replies, whole


THOUGHT, ANSWER, ARGUMENTS = "Hm, I need a tool.", "It is sleeting.", {"city": "Oslo", "days": 7}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
_SCRIPTS = (
    ["<|ask|>", "<think>", "Hm, I", " need a tool.", "</think>", "<tool_call>",
     '\n{"name": "weather", "arguments": {', '"city": "Os', 'lo", "days"',
     ": 7}}\n", "</tool_call>"],
    ["<|tell|>", "It is s", "leeting."],
)  # fmt: skip
_RECITER_TEMPLATE = (
    "{{ tools | tojson if tools }}{{ greeting }}{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|ask|>' if tools and messages[-1].role != 'tool' else '<|tell|>' }}{% endif %}"
)


def save_reciter(folder, tiny):
    """Saves a real Llama whose weights make each token depend on the last one alone.

    Given tools, it thinks and calls `weather`. Given none, or a tool's result, it answers.
    """
    visible = [text for script in _SCRIPTS for text in script[1:]]
    special = [script[0] for script in _SCRIPTS]
    backend = save_tokenizer(folder, tiny, _RECITER_TEMPLATE, visible, special)
    shape = json.loads((tiny.folder / "config.json").read_text())
    shape |= {"vocab_size": backend.get_vocab_size(), "tie_word_embeddings": False}
    shape |= {"num_hidden_layers": 2, "eos_token_id": END}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape))
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    embedding.zero_()[:, 0], head.zero_()[END, 0] = 1, 10  # any other token is the last
    steps = [pair for script in _SCRIPTS for pair in pairwise(map(backend.token_to_id, script))]
    for channel, (token, following) in enumerate(steps, 1):
        embedding[token] = torch.eye(len(embedding[token]))[channel]
        head[following, channel] = 10
    model.save_pretrained(folder)
    return folder
