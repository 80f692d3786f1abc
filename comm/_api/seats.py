"""Where a rank meets the others without MPI."""

from collectives.comm._bootstrap.addresses import INTERFACE, LOOPBACK, Address
from collectives.comm._bootstrap.seat import SECRET, Seat
from collectives.comm._runtime.endpoint import IN_CHILD
