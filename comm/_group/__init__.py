"""The one communicator: its queue of calls, their agreement round, and its statistics."""
