"""Guessers of a sequence's next tokens. The sampler checks every guess, so a wrong one costs only time."""
