import pytest

from tests.support.dockerfile import image
from tests.support.processes import ROOT


@pytest.mark.parametrize(
    ("target", "extras"),
    {"gateway": "", "worker": "", "worker-cpu": "[torch]", "worker-cuda": "[torch]"}.items(),
)
def test_an_image_has_its_extras_a_health_check_and_no_root(target, extras):
    made = image(target)
    assert (made["extras"], made["USER"], made["ENTRYPOINT"]) == (extras, "10001", ["omnibus"])
    assert made["HEALTHCHECK"]
    assert f" {target}" in (ROOT / ".github" / "workflows" / "images.yml").read_text()


def test_the_cuda_image_has_what_triton_compiles_with():
    assert {"gcc", "libc6-dev"} <= set(image("worker-cuda")["apt"])
