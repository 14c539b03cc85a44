"""Renders the user's own conversations with the gateway's code, so that tools read the same."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.files import read_prompts
from shoal.services.evaluation.questions import Question
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.conversation import ConversationWriter
from shoal.services.gateway.inputs.validation import check_tools
from shoal.services.gateway.openai_api.bodies import ChatBody


def own_questions(paths: Sequence[Path], tokenizer: Tokenizer, context: int) -> list[Question]:
    """Returns a question for each prompt in the files."""
    render_chat = partial(
        _render, tokenizer, ConversationWriter(ChatFormat.of(tokenizer), tokenizer)
    )
    return [prompt.question(tokenizer, context, render_chat) for prompt in read_prompts(paths)]


def _render(tokenizer: Tokenizer, writer: ConversationWriter, chat: Mapping[str, Any]) -> list[int]:
    request = ChatBody.parse(json.dumps(chat).encode()).request()
    check_tools(request.tools)
    written = writer.write(request.messages, request)
    return tokenizer.encode_chat(written.turns, written.tools, options=written.options)
