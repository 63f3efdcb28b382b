"""Every start must give what transformers' auto classes give, whatever is in the cache."""

import json

import pytest
import transformers

from omnibus_services.engine.layers.backbone import convert_config
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.llama.auto_classes import load_config_and_tokenizer
from omnibus_services.thinker.llama.files import fetch
from tests.support.checkpoints import tiny_chat

SCALED = {"factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
# These are in the older form of published checkpoints, and leave much to the defaults of their classes.
CONFIGS = [
    {"model_type": "llama"},
    {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3, "eos_token_id": [1, 2]},
    {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2.0}, "torch_dtype": "bfloat16"},
    {"model_type": "mistral"},
    {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 3},
    {"model_type": "qwen2", "sliding_window": 64, "tie_word_embeddings": True},
    {"model_type": "qwen3", "rope_scaling": {"type": "yarn", **SCALED}},
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return tmp_path / "home"


@pytest.fixture
def folder(tmp_path):
    return tiny_chat.checkpoint(tmp_path / "checkpoint")


def change_tokenizer(folder, **settings):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def describe(config, tokenizer):
    shape = vars(convert_config(config))
    names = ("eos_token_id", "max_position_embeddings", "tie_word_embeddings", "vocab_size", "hidden_size")
    return (
        shape | {"frequencies": shape["frequencies"].tolist()},
        [getattr(config, name) for name in names],
        tokenizer.name_or_path,
        tokenizer.eos_token_id,
        tokenizer.added_tokens_decoder,
        tokenizer.backend_tokenizer.encode_special_tokens,
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
    )


def assert_equals_the_auto_classes(folder):
    auto_classes = (transformers.AutoConfig, transformers.AutoTokenizer)
    expected = describe(*(each.from_pretrained(folder) for each in auto_classes))
    for _ in range(2):
        assert describe(*load_config_and_tokenizer(folder)) == expected


@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "LlamaTokenizerFast", None])
def test_each_version_of_a_checkpoint_loads_as_with_the_auto_classes(folder, tokenizer_class):
    change_tokenizer(folder, tokenizer_class=tokenizer_class)
    for config in CONFIGS:
        (folder / "config.json").write_text(json.dumps(config))
        assert_equals_the_auto_classes(folder)


@pytest.mark.parametrize(
    "change",
    [{"split_special_tokens": True}, {"bos_token": "<new>"}, {"extra_special_tokens": {"x_token": "<x>"}}],
)
def test_a_changed_tokenizer_is_read_again(folder, change):
    load_config_and_tokenizer(folder)
    change_tokenizer(folder, **change)
    assert_equals_the_auto_classes(folder)


def test_a_template_that_is_added_later_is_found(folder):
    load_config_and_tokenizer(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert_equals_the_auto_classes(folder)


@pytest.mark.real_weights
def test_the_default_model_loads_as_with_the_auto_classes():
    assert_equals_the_auto_classes(fetch(ModelSpec("smollm2", "smollm2")))


def test_a_cache_that_cannot_be_written_is_done_without(folder, cache):
    cache.touch()
    assert_equals_the_auto_classes(folder)


def test_a_config_that_its_class_refuses_is_refused_at_every_start(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_attention_heads": 7}))
    for _ in range(2):
        with pytest.raises(Exception, match="not a multiple of the number of attention heads"):
            load_config_and_tokenizer(folder)
