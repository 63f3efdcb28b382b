"""A start from the cache must give what a start without one gives."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from omnibus.errors import SetupError
from omnibus.protocol.requests.chat import ChatRequest
from omnibus_services.engine.cpu import graph_cache
from omnibus_services.runtime.jobs import run_inline
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.llama.adapter import load
from tests.support.checkpoints import tiny_chat
from tests.support.engines import record_logits


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return tiny_chat.checkpoint(tmp_path / "checkpoint")


def logits(folder, cached):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph_cache, "CACHED_BYTES", range(1, 10**9 * cached))
        model = load(ModelSpec("tiny", str(folder), "cpu"))
    latest = record_logits(model.engine)
    request = ChatRequest.parse({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1})
    run_inline(model.create_job(request))
    return latest[0].tolist()


def add_tensor(folder, name, tensor):
    save_file(load_file(file := folder / "model.safetensors") | {name: tensor}, file)


def test_a_graph_is_made_once_and_again_when_the_weights_change(folder, tmp_path):
    assert logits(folder, cached=True) == (expected := logits(folder, cached=False))
    written = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("model.onnx")}
    assert len(written) == 2  # These are the layers and the head.
    assert logits(folder, cached=True) == expected
    assert {file: file.stat().st_mtime_ns for file in written} == written
    add_tensor(folder, "model.layers.0.mlp.up_proj.weight", torch.ones(128, 64))
    assert logits(folder, cached=True) == logits(folder, cached=False) != expected


def test_a_tensor_with_no_place_is_refused_at_every_start(folder):
    add_tensor(folder, "model.layers.0.mlp.extra", torch.ones(1))
    for _ in range(2):
        with pytest.raises(SetupError, match=r"no place for: model\.layers\.0\.mlp\.extra\.$"):
            logits(folder, cached=True)
