"""Edits the ONNX graphs of published models, so that they run in parts and on faster kernels."""
