import pytest

from tests.support.processes import Site, in_parallel


@pytest.fixture(scope="package")
def voice_site(tmp_path_factory):
    """Two voices services, two gateways, a model that clones (`mimic`) and one that cannot (`tone`)."""
    with Site(tmp_path_factory.mktemp("voices")) as site:
        site.front, site.other_front, *_ = in_parallel(
            site.gateway,
            site.gateway,
            lambda: site.worker("voices"),
            lambda: site.worker("voices"),
            lambda: site.stand_in("mimic"),
            lambda: site.stand_in("tone"),
        )
        site.voices = f"{site.front.url}/v1/audio/voices"
        yield site
