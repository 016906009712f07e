"""From YAML to one typed tree. Nothing here imports torch."""
