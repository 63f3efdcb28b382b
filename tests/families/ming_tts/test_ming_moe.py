"""These tests cover what is particular to Ming-TTS's mixture of experts."""

import json

import pytest

from omnibus.errors import SetupError
from omnibus_services.registry import family_of
from tests.families.ming_tts.checkpoint import moe_checkpoint
from tests.support.checkpoints.layouts import hollow_out_checkpoints
from tests.support.families import BY_NAME
from tests.support.published import published_copy
from tests.support.tts_stages import (
    copy_checkpoint,
    edit_json,
    fresh_stage,
    load_on_meta,
    load_stage,
    prompt_of,
    step_on_meta,
    tiny_checkpoint,
)

KIND = BY_NAME["Ming MoE"]


def test_each_ming_is_told_from_the_others_by_its_files():
    for kind in (KIND, BY_NAME["Ming TTS"], BY_NAME["Ming flash"]):
        assert family_of(str(tiny_checkpoint(kind))).name == kind.family


def test_a_tag_in_the_text_stays_text():
    stage = fresh_stage(KIND)
    assert len(prompt_of(stage, input="<role>")) == len(prompt_of(stage, input="abcefg"))


def test_another_kind_of_rope_is_refused(tmp_path):
    folder = copy_checkpoint(KIND, tmp_path)
    edit_json(folder / "config.json", lambda config: config["llm_config"]["rope_scaling"].update(type="yarn"))
    with pytest.raises(SetupError, match="'yarn' is not served"):
        load_stage(folder)


@pytest.mark.slow
def test_the_published_backbone_of_its_sibling_loads_and_steps(monkeypatch, tmp_path):
    sibling = json.loads(published_copy("published/ming-moe/ming-lite-omni.config.json").read_text())
    hollow_out_checkpoints(monkeypatch)
    folder = moe_checkpoint(tmp_path, size="real")
    edit_json(folder / "config.json", lambda config: config.update(llm_config=sibling["llm_config"]))
    adapter = load_on_meta(folder, graphs=True, max_batch=4, cache_megabytes=1e4)
    assert step_on_meta(adapter, KIND).shape == (3, 1 + 4 * 64)
