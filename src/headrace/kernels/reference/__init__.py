"""Plain float32 PyTorch. It defines each operation, and runs wherever no kernel replaces it."""
