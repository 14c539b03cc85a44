import pytest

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


@pytest.fixture
def sdk(small):
    with openai_client(small) as opened:
        yield opened
