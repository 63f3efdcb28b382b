"""Runs chat models of the Llama, Mistral, Qwen2 and Qwen3 architectures."""
