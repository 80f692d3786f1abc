"""Going on without a lost rank, and taking a new one in. It is a layer above the TCP back end's jobs."""
