"""A rank's membership of a job that outlives its ranks."""

from collectives.comm._backends.membership.door import Description
from collectives.comm._backends.membership.membership import Change, Membership
from collectives.comm._bootstrap.launcher_link import LauncherLink
