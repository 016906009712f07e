"""The one definition of a model: its spec, its weights, and one file for each family. Importing it loads no torch."""
