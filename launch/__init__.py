"""Where to run a recipe: NeMo-Run executors, and site profiles in `sites/`."""
