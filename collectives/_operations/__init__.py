"""The tensor operations. Each checks its arguments into a `Job`, which runs once the ranks agree."""
