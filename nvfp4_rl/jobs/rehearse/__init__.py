"""One rank of a job, at full size, with stand-ins for the other ranks and for all that would be downloaded."""
