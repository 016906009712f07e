"""Each job puts the parts together. Only here, and in the commands and launchers, is a whole recipe seen."""
