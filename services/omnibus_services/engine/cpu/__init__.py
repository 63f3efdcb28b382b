"""The engine's CPU back end: each pass of a transformer is one onnxruntime graph with 8-bit weights."""
