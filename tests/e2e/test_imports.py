"""The default stack starts quickly and stays small only while each worker leaves out what it does not use."""

import re

import pytest
from huggingface_hub.constants import HF_HOME

pytestmark = pytest.mark.real_weights

NONE_USES = {"accelerate", "diffusers", "litestar", "scipy.signal", "sympy", "torch._dynamo", "triton"}
NO_MODEL = {"huggingface_hub.file_download", "onnxruntime", "torch", "transformers"}
UNUSED = {
    "smollm2": {"av", "scipy", "transformers.models"},
    "whisper": {"transformers"},
    "piper": {"scipy", "torch", "transformers"},
    "assistant": NO_MODEL | {"av"},
    "voices": NO_MODEL,
    "turns": {"huggingface_hub.file_download", "scipy", "torch", "transformers"},
}


@pytest.mark.parametrize("name", UNUSED)
def test_a_default_worker_imports_nothing_that_it_does_not_use(site, name):
    def imported():
        worker = site.worker(
            name, "--stack", "default", fork=False, CUDA_VISIBLE_DEVICES="", PYTHONVERBOSE="1"
        )
        worker.kill()
        return set(re.findall(r"^import '([\w.]+)'", worker.output, re.M))

    unused = UNUSED[name] | NONE_USES
    if (modules := imported()) & unused:  # A first start may need more, to fill the cache on disk.
        modules = imported()
    assert "omnibus_services.runtime.worker" in modules
    assert not modules & unused


def test_a_first_start_caches_only_its_own_files_and_no_librarys_telemetry(site, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    site.worker("piper", fork=False, XDG_CACHE_HOME=str(cache), HF_HOME=HF_HOME).kill()
    assert {path.name for path in cache.iterdir()} <= {"omnibus"}
