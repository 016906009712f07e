"""The GPU back ends: what they share, and one file for each kind of chip."""
