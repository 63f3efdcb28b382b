"""Runs Piper voices: VITS models in ONNX, on the CPU."""
