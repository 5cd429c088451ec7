"""Model files: GGUF, safetensors, block types and the tokenizer."""
