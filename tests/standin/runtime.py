"""Points CuPy's calls to the CUDA runtime at `csrc/runtime.c`.

CuPy links the runtime statically, so there is no library to replace. But its modules all reach the
runtime through one Cython module's table of C functions, and read that table when they are imported.
"""

import atexit
import ctypes
import uuid

from . import build
from .machine import MEMORY, NAME

_PINNED, _PAGEABLE = -1, -2
_INVALID_DEVICE = 101
_COMPUTE_CAPABILITY = (8, 0)
_C_TYPES = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "intptr_t": ctypes.c_ssize_t,
}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _Answers:
    """What the C side asks Python for."""

    def __init__(self, machine, api):
        self.machine = machine
        self.api = api

    def fail(self, status):
        raise self.api.CUDARuntimeError(status)

    def card(self, device):
        if not 0 <= device < len(self.machine.visible):
            self.fail(_INVALID_DEVICE)
        return self.machine.visible[device]

    def pci_id(self, device):
        return self.card(device).pci_id

    def properties(self, device):
        card = self.card(device)
        return {
            "name": NAME.encode(),
            "uuid": uuid.UUID(card.uuid.removeprefix("GPU-")).bytes,
            "totalGlobalMem": MEMORY,
            "major": _COMPUTE_CAPABILITY[0],
            "minor": _COMPUTE_CAPABILITY[1],
            "pciDomainID": 0,
            "pciBusID": card.bus,
            "pciDeviceID": 0,
        }

    def attribute(self, attribute, device):
        major, minor, bus = 75, 76, 33  # values of cudaDeviceAttr
        known = {major: _COMPUTE_CAPABILITY[0], minor: _COMPUTE_CAPABILITY[1], bus: self.card(device).bus}
        return known.get(attribute, 0)

    def can_access_peer(self, device, peer):
        return device != peer and self.machine.peer_to_peer(self.card(device), self.card(peer))

    def pointer_attributes(self, address, owner):
        if owner == _PAGEABLE:
            return self.api.PointerAttributes(-2, 0, address, self.api.memoryTypeUnregistered)
        if owner == _PINNED:
            return self.api.PointerAttributes(0, address, address, self.api.memoryTypeHost)
        return self.api.PointerAttributes(owner, address, 0, self.api.memoryTypeDevice)


def _for_python(name, signature):
    """The replacement as Python code calls it: without the arguments that Cython adds."""
    result, _, arguments = signature.removesuffix(")").partition("(")
    types = [_C_TYPES[word] for word in arguments.split(", ") if word in _C_TYPES]
    return build.function(name, ctypes.py_object if "*" in result else _C_TYPES[result.strip()], *types)


def install(machine):
    library = build.library()
    build.driver()
    import cupy_backends.cuda.api.runtime as api

    cards = (ctypes.c_int * len(machine.visible))(*(card.number for card in machine.visible))
    library.device_configure(len(cards), cards, ctypes.c_size_t(MEMORY))
    library.standin_connect(ctypes.py_object(_Answers(machine, api)))
    atexit.register(library.standin_exit)

    for name, capsule in list(api.__pyx_capi__.items()):
        if replacement := getattr(library, f"cupy_{name}", None):
            signature = _capsule_name(capsule)  # a static string, so the new capsule can share it
            api.__pyx_capi__[name] = _new_capsule(replacement, signature, None)
            setattr(api, name, _for_python(f"cupy_{name}", ctypes.string_at(signature).decode()))

    begin = build.function("standin_begin_capture", ctypes.py_object, ctypes.c_ssize_t, ctypes.c_int)
    api.streamBeginCapture = lambda stream, mode=api.streamCaptureModeRelaxed: begin(stream, mode)
