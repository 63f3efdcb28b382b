import pytest

from omnibus.errors import SetupError
from omnibus_gateway.policy import Policy


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"keys": ("",)}, "--api-key"),
        ({"requests_per_key": 2}, "--api-key"),
        ({"origins": ("app.example",)}, "--allowed-origins"),
        ({"origins": ("null",)}, "--allowed-origins"),
        ({"hosts": ("https://speech.example",)}, "--allowed-hosts"),
        ({"media_domains": ("https://cdn.example",)}, "--allowed-media-domains"),
    ],
)
def test_a_setting_that_would_not_guard_is_refused(settings, flag):
    with pytest.raises(SetupError, match=flag):
        Policy(**settings)
