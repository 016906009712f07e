"""Rewards and environments: their interface, and the ones that are built in."""
