"""A streaming gateway in front of two LLM providers."""
