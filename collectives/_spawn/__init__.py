"""`spawn`. Its `processes`, `keeper` and `environment` know no pickles, and serve `_launch` too."""
