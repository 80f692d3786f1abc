"""The `Communicator` protocol and the types in its signatures, for those who write a back end."""

from . import _released_pickles as _released_pickles
from ._base.buffer import Buffer
from ._base.dtypes import DType, ReduceOp
from .protocol import Communicator, Envelope

__all__ = ["Buffer", "Communicator", "DType", "Envelope", "ReduceOp"]
