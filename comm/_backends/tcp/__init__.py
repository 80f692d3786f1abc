"""The TCP back end, which needs no MPI."""
