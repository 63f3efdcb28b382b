import pytest

from tests.support.responses import speech_socket


@pytest.fixture
async def stream(shared_site):
    async with speech_socket(shared_site.front.url) as client:
        yield client
