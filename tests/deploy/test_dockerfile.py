import pytest

from tests.images.build import TARGETS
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


@pytest.mark.parametrize("target", TARGETS)
def test_an_edit_to_the_source_runs_no_step_of_an_image_again(target):
    steps = [step for step in image(target)["instructions"] if step.startswith(("RUN", "COPY"))]
    assert [step for step in steps if step.startswith("COPY") and "=requirements" not in step] == [steps[-1]]


def test_the_cuda_image_has_what_triton_compiles_with():
    assert {"gcc", "libc6-dev"} <= set(image("worker-cuda")["apt"])
