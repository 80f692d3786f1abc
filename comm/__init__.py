"""The `Communicator` protocol and the types in its signatures, for those who write a back end."""

from ._buffer import Buffer
from ._dtypes import DType, ReduceOp
from ._protocol import Communicator, Envelope

__all__ = ["Buffer", "Communicator", "DType", "Envelope", "ReduceOp"]
