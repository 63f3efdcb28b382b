"""Loads a checkpoint's weights and tokenizer onto a device."""
