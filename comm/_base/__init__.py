"""Errors, dtypes, ops, buffers, the pool and the counters: what every other layer is written in."""
