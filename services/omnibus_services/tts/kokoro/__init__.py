"""Runs Kokoro-82M in ONNX, on the CPU."""
