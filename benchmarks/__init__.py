"""Every figure in the docs comes from here: speed on one Hopper GPU, and the studies on a CPU."""
