import pytest

from tests.support.processes import Site


@pytest.fixture(scope="package")
def voice_site(tmp_path_factory):
    """Two voices services, two gateways, a model that clones (`mimic`) and one that cannot (`tone`)."""
    with Site(tmp_path_factory.mktemp("voices")) as site:
        site.worker("voices")
        site.worker("voices")
        site.stand_in("mimic")
        site.stand_in("tone")
        site.front, site.other_front = site.gateway(), site.gateway()
        site.voices = f"{site.front.url}/v1/audio/voices"
        yield site
