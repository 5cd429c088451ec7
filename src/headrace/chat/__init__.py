"""Chat templates, reasoning and tool-call parsing, and constraints."""
