"""The blocks that models are made of, and the state that each keeps."""
