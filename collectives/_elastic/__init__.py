"""Training that outlives a lost rank, and takes a new one in."""
