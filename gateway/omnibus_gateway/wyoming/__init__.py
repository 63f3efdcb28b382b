"""Serves speech and transcription over Wyoming, the protocol of Home Assistant's voice assistants."""
