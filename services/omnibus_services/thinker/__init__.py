"""The `thinker` stage, which serves a chat model (an LLM) that answers in text."""
