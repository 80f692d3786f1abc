"""The MPI back end, and everything that works round an MPI library's start-up or exit."""
