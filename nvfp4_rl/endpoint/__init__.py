"""The policy behind HTTP, for agents that were written against a hosted model."""
