"""`profile`: record operations, gather the ranks' records, and show them as tables, a trace and advice."""
