"""From the recipe's precision settings to a format for each module."""
