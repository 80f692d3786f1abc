"""The doctor's checks. Each gives a finding, and a finding that is a problem has a remedy."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import NamedTuple

import collectives as cc
from collectives._init import without_nccl
from collectives.comm._api.backends import facts, has_gpu, slurm_hint
from collectives.comm._api.base import HAVE_CORE, core, name_ranks
from collectives.comm._api.group import NO_CORE, SWITCHED_OFF, Backend, group_of
from collectives.comm._api.system import inventory, is_oversubscribed, launchers

from . import terminal, units

OK, WARNING, FATAL = "ok", "warning", "fatal"

_OURS = "tensor-collectives"
_PACKAGES = (_OURS, "numpy", "mpi4py", "ml_dtypes", "torch", "cupy-cuda12x", "cupy-cuda13x")
_SHARED_SETTINGS = ("COLLECTIVES_SEGMENT_BYTES",)  # ranks that differ in these would cut messages differently
_VECTOR_WIDTHS = {"avx512": "AVX-512, 512-bit", "avx2": "AVX2, 256-bit", "portable": "portable, 128-bit"}
_ALL_MUST_COME = "Check that every rank runs this command, and that the hosts reach each other"


class Finding(NamedTuple):
    status: str
    topic: str
    text: str
    remedy: str = ""


def launcher() -> Finding:
    if found := launchers.detect():
        size = units.count(found.size, "rank") if found.size else "a number of ranks that it does not give"
        return Finding(OK, "launcher", f"{found.name}, with {size}")
    return Finding(OK, "launcher", f"none. {terminal.on_two_ranks('doctor')} checks a real job")


def failed_start(error: cc.DistributedError) -> Finding:
    """These errors end with their remedy."""
    cause = error.__cause__ if isinstance(error.__cause__, cc.BackendUnavailableError) else error
    text, _, remedy = str(cause).rstrip(".").rpartition(". ")
    if not text:
        text, remedy = remedy, _ALL_MUST_COME
    if isinstance(error, cc.CollectiveTimeoutError):  # its last sentence is no remedy
        text, remedy = str(error).rstrip("."), _ALL_MUST_COME
    if not launchers.detect() and not HAVE_CORE:
        text += ". TCP needs the C core, so one process works, but no job of several can start"
    return Finding(FATAL, "start-up", text, f"{remedy}.")


def _lightning() -> list[Finding]:
    """Installing this package brings mpi4py, which breaks Lightning as long as there is no MPI library."""
    if not find_spec("mpi4py") or facts.has_mpi_library():
        return []
    if not any(map(find_spec, ("lightning", "pytorch_lightning", "lightning_fabric"))):
        return []
    return [
        Finding(
            WARNING,
            "Lightning",
            "its Trainer imports mpi4py, and so dies with RuntimeError while there is no MPI library, "
            "even in programs that do not use this package",
            "Load your site's MPI, or pip install 'tensor-collectives[mpich]'. A program that imports "
            "collectives.torch_backend before it makes the Trainer needs neither.",
        )
    ]


def backend(comm: Backend) -> Finding:
    hosts = len(group_of(comm).ranks.hosts)
    text = f"{comm.backend}, {units.count(comm.size, 'rank')} on {units.count(hosts, 'host')}"
    if about_gpus := without_nccl.get(comm):
        remedy = "Start at most one rank for each GPU, with CuPy and NCCL installed on every host."
        return Finding(WARNING, "back end", f"{text}; {about_gpus}", remedy)
    if comm.size == 1 and (sign := launchers.sign_of_a_job()):
        remedy = "If you started several processes, use torchrun, or the mpirun of the MPI that mpi4py loads."
        return Finding(WARNING, "back end", f"{text}, though {sign}", remedy)
    return Finding(OK, "back end", text)


def of_this_rank(comm: Backend | None) -> list[Finding]:
    """`comm` is None if no back end started."""
    network = facts.network_of(comm) if comm else None
    packages = ", ".join(f"{name} {version}" for name, version in _packages().items())
    return [
        *(_mpi() if network == "mpi" else [_no_mpi()] if comm else ()),
        *_lightning(),
        _core(),
        *(_host(comm) if comm else ()),
        *_gpus(),
        *_slurm(),
        Finding(OK, "packages", packages),
    ]


def _mpi() -> Iterator[Finding]:
    vendor, version, standard, level = facts.mpi_facts()
    yield Finding(OK, "MPI library", f"{vendor} {version} (MPI {standard})")
    if level == "multiple":
        yield Finding(OK, "thread level", "MPI_THREAD_MULTIPLE")
    else:
        yield Finding(
            WARNING,
            "thread level",
            f"MPI_THREAD_{level.upper()}, so async_op=True and GradientSync do not overlap with computing",
            "Unset MPI4PY_RC_THREAD_LEVEL, or use an MPI that was built with MPI_THREAD_MULTIPLE.",
        )
    if not launchers.detect():
        yield _mpirun(vendor)


def _no_mpi() -> Finding:
    if facts.has_mpi_library():
        return Finding(OK, "MPI library", "not used by this job")
    return Finding(
        OK,
        "MPI library",
        "none loads. torchrun and spawn need none; for mpirun, load your site's MPI, or "
        "pip install 'tensor-collectives[mpich]'",
    )


def _mpirun(vendor: str) -> Finding:
    """Whether the launcher that the shell would find belongs to the library."""
    path, folder = shutil.which("mpirun") or shutil.which("mpiexec"), os.path.dirname(sys.executable)
    remedy = f"Put {vendor}'s own mpirun first on PATH (a wheel installs it in {folder})."
    if path is None:
        if srun := shutil.which("srun"):
            return Finding(OK, "mpirun", f"none on PATH, but there is {srun}")
        return Finding(WARNING, "mpirun", "none on PATH", remedy)
    try:
        said = subprocess.run([path, "--version"], capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        return Finding(WARNING, "mpirun", f"{path} does not run: {error}", remedy)
    if (b"Open MPI" in said or b"OpenRTE" in said) != (vendor == "Open MPI"):
        return Finding(WARNING, "mpirun", f"{path} belongs to another MPI than {vendor}", remedy)
    return Finding(OK, "mpirun", path)


def _core() -> Finding:
    if HAVE_CORE:
        return Finding(OK, "C core", f"built; its vectors here are {_VECTOR_WIDTHS[core.kernels()]}")
    state = "is not built"
    try:
        import_module("collectives.comm._core")
    except ModuleNotFoundError:
        pass
    except ImportError as error:
        state = f"does not load ({error})"
    return Finding(
        WARNING,
        "C core",
        f"{state}. Jobs under torchrun or spawn cannot start. Under mpirun everything still works, but more "
        "slowly. Lost: shared memory between a host's ranks (MPI carries their data), the fast path for "
        "small calls, the vector kernels (NumPy reduces), and all_reduce of shared_zeros without a copy",
        "Install a C compiler and Python's headers, then reinstall this package with pip's "
        "--force-reinstall --no-cache-dir.",
    )


def _host(comm: Backend) -> Iterator[Finding]:
    group = group_of(comm)
    if error := group.engines.sharing_error:
        remedy = "Run a host's ranks as one user, in one PID namespace (one container), with /proc mounted."
        if error.problem == SWITCHED_OFF:
            remedy = "Unset COLLECTIVES_SHARED_MEMORY."
        elif error.problem == NO_CORE:
            remedy = "Build the C core for every rank."
        carrier = "TCP" if facts.network_of(comm) == "tcp" else "MPI"
        yield Finding(WARNING, "shared memory", f"off, so {carrier} carries a host's data: {error}", remedy)
    elif comm.local_size > 1:
        yield Finding(OK, "shared memory", f"joins the {comm.local_size} ranks of a host")
    if os.environ.get("COLLECTIVES_FAST_PATH") == "0":
        yield Finding(WARNING, "fast path", "off, so small calls are slower", "Unset COLLECTIVES_FAST_PATH.")
    share = f"{units.figure(group.ranks.core_share)} for each rank"
    if is_oversubscribed(group.ranks.core_share):
        remedy = "Start fewer ranks on a host, or give the job more cores."
        yield Finding(WARNING, "cores", f"{share}: oversubscribed, so ranks wait for their turns", remedy)
    else:
        yield Finding(OK, "cores", share)


def _gpus() -> Iterator[Finding]:
    gpus = inventory.gpus()
    if not gpus and not has_gpu():
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        yield Finding(OK, "GPUs", "none" if setting is None else f"none (CUDA_VISIBLE_DEVICES={setting!r})")
        yield Finding(OK, "NCCL", "not needed without GPUs")
        return
    names, install = [gpu.name for gpu in gpus], f"{inventory.install_command()}."
    listed = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    try:
        inventory.require(gpus[0].device if gpus else "cuda")
    except cc.DistributedError as error:
        text = f"{listed or 'the driver has some'}. {error}"
        yield Finding(WARNING, "GPUs", text, f"Check nvidia-smi, then {install}")
    else:
        yield Finding(OK, "GPUs", listed)
    try:
        yield Finding(OK, "NCCL", facts.nccl_version())
    except cc.BackendUnavailableError as error:
        text = f"does not load ({error}), so GPU data goes through host memory"
        yield Finding(WARNING, "NCCL", text, install)


def _slurm() -> Iterator[Finding]:
    if hint := slurm_hint():
        text, _, remedy = hint.rpartition(": ")
        yield Finding(WARNING, "Slurm", text, remedy.capitalize())


def _packages() -> dict[str, str]:
    """A module that is loaded knows best. The others are not loaded just to ask."""
    found = {"Python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = getattr(sys.modules.get(name), "__version__", None) or metadata.version(name)
    return found


def versions(comm: Backend) -> dict[str, str]:
    """Everything that ranks should have alike."""
    found = _packages()
    if facts.network_of(comm) == "mpi":
        found["MPI"] = " ".join(facts.mpi_facts()[:2])
    else:
        found.pop("mpi4py", None)
    if "cupy" in sys.modules:
        with suppress(cc.BackendUnavailableError):
            found["NCCL"] = facts.nccl_version()
    return found | {name: os.environ[name] for name in _SHARED_SETTINGS if name in os.environ}


def differences(reports: list[dict[str, str]]) -> list[Finding]:
    found = []
    for name in dict.fromkeys(name for report in reports for name in report):
        holders: dict[str, list[int]] = {}
        for rank, report in enumerate(reports):
            holders.setdefault(report.get(name, "none"), []).append(rank)
        if len(holders) > 1:
            spread = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
            status = FATAL if name in (_OURS, "NCCL", *_SHARED_SETTINGS) else WARNING
            verb = "Set" if name in _SHARED_SETTINGS else "Install"
            remedy = f"{verb} the same {name} for every rank."
            found.append(Finding(status, "versions", f"{name} differs: {spread}", remedy))
    return found or [Finding(OK, "versions", "the same on all ranks")] * (len(reports) > 1)
