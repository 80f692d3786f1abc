"""Starting a back end, and facts about its libraries."""

from collectives.comm._backends import choice, facts, threads
from collectives.comm._backends.aborting import ABORT_LISTENERS, abort_job
from collectives.comm._backends.facts import raw_call
from collectives.comm._backends.mpi.communicator import MPICommunicator
from collectives.comm._backends.mpi.process import refuse_in_child
from collectives.comm._backends.nccl.communicator import NCCLCommunicator
from collectives.comm._backends.nccl.startup import has_gpu, slurm_hint
from collectives.comm._backends.threads import NoOpCommunicator, ThreadCommunicator, ThreadRank, current
from collectives.comm._engines.shared_memory import SharingError
