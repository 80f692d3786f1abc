"""The format of a packet: a fixed front, a header and, if it is short, the data.

Longer data follows as a rendezvous payload. Control messages are packets too. All packets have one transport
tag, so a rank's close notice arrives after its messages.
"""

import struct

FRONT = struct.Struct("<IiiIQQ")  # kind, source, tag, header length, payload number or 0, data length

#: The kinds. A lone message is one whose sender had no other send open, so that no cancellation of an earlier
#: payload can follow it. Only the fast path makes that distinction.
NO_PACKET, MESSAGE, LONE_MESSAGE, CONTROL, CANCELLATION = range(5)

EAGER_BYTES = 3 << 10  # with its header, a packet is then short enough for any MPI to send at once
