"""The roots of the error tree. They live in the lowest layer so that every layer can raise them."""


class DistributedError(Exception):
    """Base of every error that this package raises."""

    __module__ = "collectives"


class UsageError(DistributedError, ValueError):
    """This rank's arguments are wrong. Nothing was changed."""

    __module__ = "collectives"
