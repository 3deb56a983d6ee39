"""The ranks of a job. Nothing here loads NumPy, torch or MPI until it is needed."""
