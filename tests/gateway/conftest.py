from functools import cache

import pytest

from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.gateway.outputs.answers import AnswerStream
from shoal.services.infra.errors import UnavailableError
from support.chats import FAMILIES, ChatModel, save_reciter
from support.models import SHALLOW
from support.services import LocalService, openai_client


@pytest.fixture(scope="package")
def service(checkpoint, profile):
    options = {"recipe": "balanced", "short_prompt_tokens": 256, "max_context": 2048}
    with LocalService(checkpoint, profile, **options) as running:
        yield running


@pytest.fixture(scope="package")
def small(tiny):
    """Of the tiny model. Every prompt is handed off."""
    with LocalService(tiny, SHALLOW) as running:
        yield running


@pytest.fixture(scope="package")
def reciter_checkpoint(tiny, tmp_path_factory):
    return open_checkpoint(str(save_reciter(tmp_path_factory.mktemp("reciter"), tiny)))


@pytest.fixture(scope="package")
def reciter(reciter_checkpoint):
    """Of a model that thinks, calls a tool and answers, always in the same words."""
    with LocalService(reciter_checkpoint, prefill=0) as running:
        yield running


@pytest.fixture(scope="package")
def model_of(tiny, tmp_path_factory):
    """Returns a function that gives a family's tokenizer and chat format."""
    return cache(lambda name: ChatModel(tmp_path_factory.mktemp("chat"), tiny, FAMILIES[name]))


@pytest.fixture
def failing_streams(monkeypatch):
    """Makes every answer fail after its first token."""
    reply_to = AnswerStream.reply_to

    def fail_later(stream, token):
        if stream.tokens:
            raise UnavailableError("the worker has gone")
        return reply_to(stream, token)

    monkeypatch.setattr(AnswerStream, "reply_to", fail_later)


@pytest.fixture
def sdk(small):
    with openai_client(small) as opened:
        yield opened
