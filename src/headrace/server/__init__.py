"""The HTTP server. It knows nothing of tensors."""
