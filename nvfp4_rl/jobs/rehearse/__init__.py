"""One rank of a job, at full size, with fakes of the other ranks and of all that would be downloaded."""
