"""The `thinker` stage: a chat model that answers in text."""
