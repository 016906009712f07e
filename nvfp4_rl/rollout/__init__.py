"""Episodes, the buffer of their groups, and where the samplers that play them are placed."""
