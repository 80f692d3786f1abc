"""Gives each thread pool (torch's, BLAS's and OpenMP's) this rank's share of its host's cores."""

import ctypes
import os
import sys
from types import ModuleType

from collectives.comm._api.system import usable_cores

# Every pool falls back on OMP_NUM_THREADS. These variables each set one kind of pool.
_OWN_VARIABLES = {
    "mkl": ("MKL_NUM_THREADS",),  # torch reads it too
    "openblas": ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS"),
    "blis": ("BLIS_NUM_THREADS",),
}
_BUILD_LIMITS = {32, 64, 128, 256}  # on a larger host, OpenBLAS starts as many threads as it was built for


def cap_compute_threads(share: float, unbound_cores: int) -> None:
    """Size every pool whose count the user has not chosen, whether its library is loaded yet or not.

    A library may have taken its default from the `unbound_cores` that the rank had before `init` pinned it.
    """
    if os.environ.get("OMP_NUM_THREADS"):
        return
    from threadpoolctl import ThreadpoolController

    limit = max(1, int(share + 1e-6))
    if limit > 1:
        limit = min(limit, _physical_cores() or limit)  # more than this gains nothing
    defaults = {unbound_cores, os.cpu_count()} | {n for n in _BUILD_LIMITS if n < unbound_cores}
    chosen = {kind for kind, names in _OWN_VARIABLES.items() if any(map(os.environ.get, names))}
    variables = [names[0] for kind, names in _OWN_VARIABLES.items() if kind not in chosen]
    if not chosen:
        variables.append("OMP_NUM_THREADS")

    torch = sys.modules.get("torch")
    torch_count = torch.get_num_threads() if torch else None
    outdated = torch_count == unbound_cores > len(usable_cores())  # a thread for each core that it had
    keeps_torch = torch is None or "mkl" in chosen or (_was_set(torch, defaults) and not outdated)
    limited_by_hand = False
    for pool in ThreadpoolController().lib_controllers:
        kind, count = pool.internal_api, pool.num_threads
        if kind in chosen or (kind in ("openmp", "mkl") and count == torch_count):
            continue  # the second is torch's pool
        if not _is_default(count, defaults):
            limited_by_hand = True
        elif count > limit:
            pool.set_num_threads(limit)
    if torch and not keeps_torch and not (limited_by_hand and torch.get_num_threads() < limit):
        torch.set_num_threads(limit)
    os.environ.update(dict.fromkeys(variables, str(limit)))  # for libraries that load later


def _physical_cores() -> int | None:
    import psutil  # only when it is needed, since it takes long

    return psutil.cpu_count(logical=False)


def _is_default(count: int, defaults: set[int | None]) -> bool:
    return count in defaults or count == _physical_cores()


def _was_set(torch: ModuleType, defaults: set[int | None]) -> bool:
    """Whether the user has set torch's count.

    The count alone cannot tell where torch takes its default from MKL, which picks one thread under mpirun.
    But `torch.set_num_threads` also stops MKL from adjusting its count, and MKL can be asked about that.
    """
    library = ctypes.CDLL(torch._C.__file__)
    for name in ("MKL_Get_Dynamic", "mkl_serv_get_dynamic"):  # a shared MKL, or one linked into torch
        if hasattr(library, name) and "MKL_DYNAMIC" not in os.environ:
            return not getattr(library, name)() or torch.get_num_threads() != library.MKL_Get_Max_Threads()
    return not _is_default(torch.get_num_threads(), defaults)
