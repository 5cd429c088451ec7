"""Every operation on tensors: a plain reference, and its GPU and CPU kernels."""
