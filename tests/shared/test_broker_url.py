import pytest

from omnibus import Client
from omnibus.errors import SetupError
from omnibus.transport.broker_url import BrokerUrl


def test_the_first_scheme_and_credentials_hold_for_every_server():
    url = BrokerUrl.parse("nats://a.b:p%40%2Cw@one, [::1]:5,nats://three/?replicas=2")
    assert (url.servers, url.replicas) == (["nats://one:4222", "nats://[::1]:5", "nats://three:4222"], 2)
    assert url.settings == {"user": "a.b", "password": "p@,w", "inbox_prefix": "_INBOX.a_b"}


@pytest.mark.parametrize(
    "url",
    [
        "",
        "http://u:secret@a",
        "nats://u:secret/x@a",
        "nats://u:secret?x@a",
        "u:secret@a:x",
        "u:secret@a?cert=no",
    ],
)
def test_a_malformed_url_is_explained_without_its_password(url):
    with pytest.raises(SetupError, match="broker's") as refused:
        Client(url)
    assert "secret" not in str(refused.value)
