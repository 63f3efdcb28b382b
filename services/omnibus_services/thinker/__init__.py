"""The `thinker` stage serves a chat model (an LLM) that answers in text."""
