"""The public communicator classes, the choice among them, and each vendor's code."""
