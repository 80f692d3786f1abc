"""What `collectives run` needs to hear its ranks, answer them, and meet the launchers of other hosts."""

from collectives.comm._base.version import VERSION
from collectives.comm._bootstrap.journal import Journal
from collectives.comm._bootstrap.launcher_desk import Contacts, Desk, Placement, reserved_port
from collectives.comm._bootstrap.launcher_link import LINK, Event, LauncherLink
from collectives.comm._bootstrap.launcher_meeting import Hosts, LauncherMeeting, Setback
from collectives.comm._bootstrap.seat import secret
from collectives.comm._bootstrap.witness import INQUIRY_SECONDS, Card, has_exited
