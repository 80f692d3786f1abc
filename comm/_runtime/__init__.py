"""Progress, matching, waiting, and knowing which ranks are still there."""
