"""The tensor operations. Each checks its arguments into a `WorkItem`, which runs once the ranks agree."""
