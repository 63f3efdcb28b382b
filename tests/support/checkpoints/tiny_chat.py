"""Small chat checkpoints in the real layouts, written by transformers' own `save_pretrained`."""

import torch
import transformers

from tests.support.checkpoints.layouts import train_tokenizer
from tests.support.checkpoints.training import memorize
from tests.support.checkpoints.weights import drawn

# Each layout has its distinctive feature switched on: RoPE scaling, a sliding window, biases or QK norms.
LAYOUTS = {
    "llama": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    },
    "mistral": {"sliding_window": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
}
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n"
    "{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|im_end|>{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
ASK = {"role": "user", "content": "Is it warm in Zürich or Oslo?"}
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Zürich", "Oslo")]
CALLED = {
    "role": "assistant",
    "content": "Let me look.\n",
    "tool_calls": [{"function": call} for call in CALLS],
}
RESULTS = [{"role": "tool", "content": degrees} for degrees in ("21", "4")]
LESSONS = {
    "Count.": "One two, three four. Five six",
    "Ponder.": "<think>\nA secret plan.\n</think>\n\nYes it is.",
    "Break.": "All is well. Now fail here. And more.",
    "Drag.": "Go on. Now hold " + "slow " * 20 + "done. Bye.",
}


def _tokenizer():
    tokenizer = train_tokenizer([str([TOOLS, ASK, CALLED, RESULTS]), *LESSONS, *LESSONS.values()], 400)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])  # Qwen's are not special.
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def checkpoint(folder, layout="qwen3", trained=False, context=1024, **saving):
    tokenizer = _tokenizer()
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "max_position_embeddings": context,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 416}
    config = transformers.AutoConfig.for_model(
        layout, **sizes, **LAYOUTS[layout], eos_token_id=tokenizer.eos_token_id
    )
    model = drawn(transformers.AutoModelForCausalLM.from_config(config))
    if trained:
        _train(model, tokenizer)
    model.save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return folder


def _train(model, tokenizer):
    """Train the model until it gives the assistant's turns of these chats."""
    chats = [
        ([{"role": "user", "content": ask}, {"role": "assistant", "content": answer}], None)
        for ask, answer in LESSONS.items()
    ]
    chats += [([ASK, CALLED, *RESULTS, {"role": "assistant", "content": "Only in Zürich."}], TOOLS)]
    chats += [([ASK, {"role": "assistant", "content": "No idea."}], None)]
    rows = [
        tokenizer.apply_chat_template(chat, tools=tools, return_tensors="pt")["input_ids"][0]
        for chat, tools in chats
    ]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    is_reply = torch.zeros_like(tokens, dtype=torch.bool)
    for row, (chat, tools) in zip(is_reply, chats, strict=True):
        for turn in (turn for turn, message in enumerate(chat) if message["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(chat[:turn], tools=tools, add_generation_prompt=True)
            answered = tokenizer.apply_chat_template(chat[: turn + 1], tools=tools)
            row[len(prompt["input_ids"]) : len(answered["input_ids"])] = True

    def compute_losses():
        hidden = model.model(tokens, use_cache=False).last_hidden_state
        logits = model.lm_head(hidden[:, :-1][is_reply[:, 1:]])
        return torch.nn.functional.cross_entropy(logits, tokens[is_reply], reduction="none")

    memorize(list(model.parameters()), compute_losses, learning_rate=1e-2)
    model.generation_config.do_sample, model.generation_config.top_k = True, 1
