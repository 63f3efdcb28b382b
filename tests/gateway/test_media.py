import base64
import random

import pytest

from omnibus import OmnibusError
from omnibus_gateway.dispatch import media
from omnibus_gateway.policy import Policy
from tests.support.file_server import file_server


@pytest.fixture
def server():
    with file_server() as server:
        yield server


async def test_a_download_is_bounded_in_time_and_is_not_unpacked(server, monkeypatch):
    fetcher = media.MediaFetcher(Policy(media_domains=(server.place,)))
    home = f"http://{server.place}"
    (packed,) = (await fetcher.fetch([f"{home}/packed"], "f", 2**20)).values()
    assert len(packed) < 100_000
    with pytest.raises(OmnibusError, match="may have"):  # A file counts each time that it is named.
        await fetcher.fetch([f"{home}/packed"] * 60, "f", 2**20)
    with pytest.raises(OmnibusError, match="allowed-media-domains"):
        await media.MediaFetcher(Policy()).fetch([f"{home}/a"], "f", 100)
    monkeypatch.setattr(media, "FETCH_SECONDS", 0.3)
    with pytest.raises(OmnibusError, match="did not come within"):
        await fetcher.fetch([f"{home}/slow"], "f", 2**20)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://cdn.example/a", True),
        ("http://CDN.example:80/a", True),
        ("https://a.b.files.example/a", True),
        ("https://tls.example/a", True),
        ("http://tls.example/a", False),
        ("https://cdn.example:8443/a", False),
        ("https://cdn.example.org/a", False),
        ("https://myfiles.example/a", False),
        ("https://files.example/a", False),
    ],
)
def test_a_domain_allows_its_name_and_port_alone(url, allowed):
    fetcher = media.MediaFetcher(Policy(media_domains=("cdn.example", "*.files.example", "tls.example:443")))
    assert fetcher.allows(media.httpx2.URL(url)) == allowed


def test_base64_is_decoded_across_chunks(monkeypatch):
    monkeypatch.setattr(media, "_CHUNK_CHARACTERS", 7)
    for size in range(1, 200):
        file = random.Random(size).randbytes(size)
        assert (
            media.decode_data_uri(f"data:audio/wav;base64,{base64.encodebytes(file).decode()}", "f") == file
        )
    with pytest.raises(OmnibusError, match="inline"):
        media.decode_data_uri("data:audio/wav;base64,AAAAAAAAAA", "f")
