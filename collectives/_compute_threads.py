"""Keeps the ranks of one host from each starting a compute thread for every core."""

import os
import sys

_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_RARE_SETTINGS = ("BLIS_NUM_THREADS", "GOTO_NUM_THREADS")


def cap_compute_threads(share: float, unbound_cores: int) -> None:
    """Limit torch and BLAS to this rank's share of the cores, unless the user has chosen a count.

    torch may have taken its default from the `unbound_cores` that the rank had before `init` pinned it.
    """
    if any(os.environ.get(name) for name in _SETTINGS + _RARE_SETTINGS):
        return
    import psutil
    from threadpoolctl import ThreadpoolController

    limit, physical = max(1, int(share + 1e-6)), psutil.cpu_count(logical=False)
    limit = min(limit, physical or limit)  # torch's default, which a cap must not raise
    defaults = {unbound_cores, psutil.cpu_count(), physical}
    torch = sys.modules.get("torch")
    if torch and torch.get_num_threads() not in defaults:
        return
    os.environ.update(dict.fromkeys(_SETTINGS, str(limit)))  # for libraries that load later
    if torch and torch.get_num_threads() > limit:
        torch.set_num_threads(limit)
    for library in ThreadpoolController().lib_controllers:
        if library.num_threads > limit:
            library.set_num_threads(limit)
