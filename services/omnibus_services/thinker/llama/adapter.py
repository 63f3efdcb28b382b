"""Loads a chat model of the Llama, Mistral, Qwen2 or Qwen3 architecture."""

import transformers

from omnibus_services.engine.loading.weights import silence_logging
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.chat_engine import build_engine, fast_context, open_weights
from omnibus_services.thinker.chat_model import ChatModel
from omnibus_services.thinker.llama.auto_classes import load_config_and_tokenizer
from omnibus_services.thinker.llama.files import Options, fetch


def load(spec: ModelSpec) -> ChatModel:
    silence_logging(transformers)
    options, folder = Options.model_validate(spec.options), fetch(spec)
    config, tokenizer = load_config_and_tokenizer(folder)
    engine = build_engine(config, weights := open_weights(spec, folder), options)
    model = ChatModel(folder, config, tokenizer, engine, options)
    if weights.placement.device.type == "cpu":
        model.capabilities["fast_context"] = fast_context(config)
    model.warm_up()
    return model
