"""Diffusion in a periodic cube, by a 3-D FFT forward and back at each step.

A rank holds a slab, which is a part of axis 0. To transform along that axis, the ranks trade their slabs for
parts of axis 1, which are called spectra here.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import collectives as cc

from . import Program, Run

Field = NDArray[np.complex128]
Decay = NDArray[np.float64]
Trade = Callable[[Field, Field], None]  # fills its second argument from its first
STEPS = 10


def diffuse(start: Field, decay: Decay, forward: Trade, back: Trade) -> Field:
    slab, spectrum = start.copy(), np.empty(decay.shape, np.complex128)
    for _ in range(STEPS):
        np.fft.fftn(slab, axes=(1, 2), out=slab)
        forward(slab, spectrum)
        np.fft.fft(spectrum, axis=0, out=spectrum)
        spectrum *= decay
        np.fft.ifft(spectrum, axis=0, out=spectrum)
        back(spectrum, slab)
        np.fft.ifftn(slab, axes=(1, 2), out=slab)
    return slab


def with_collectives(comm: cc.Communicator, start: Field, decay: Decay) -> Field:
    def forward(slab: Field, spectrum: Field) -> None:
        cc.all_to_all(comm, slab, split_axis=1, concat_axis=0, out=spectrum)

    def back(spectrum: Field, slab: Field) -> None:
        cc.all_to_all(comm, spectrum, split_axis=0, concat_axis=1, out=slab)

    return diffuse(start, decay, forward, back)


def with_mpi4py(comm: MPI.Intracomm, start: Field, decay: Decay) -> Field:
    thickness, _, side = start.shape
    packed = np.empty((comm.size, thickness, thickness, side), np.complex128)
    as_in_slab = packed.swapaxes(0, 1)

    def forward(slab: Field, spectrum: Field) -> None:
        as_in_slab[...] = slab.reshape(as_in_slab.shape)
        comm.Alltoall(packed, spectrum)

    def back(spectrum: Field, slab: Field) -> None:
        comm.Alltoall(spectrum, packed)
        slab.reshape(as_in_slab.shape)[...] = as_in_slab

    return diffuse(start, decay, forward, back)


def prepare(comm: cc.Communicator, size: int) -> tuple[Run, Run]:
    side = size + -size % comm.size  # the twin's Alltoall needs equal slabs
    mine = cc.shard(comm, side)
    start = np.random.default_rng(comm.rank).normal(size=(len(mine), side, side)).astype(np.complex128)
    squares = np.fft.fftfreq(side) ** 2
    decay = np.exp(-(squares[:, None, None] + squares[mine.start : mine.stop, None] + squares))
    return partial(with_collectives, comm, start, decay), partial(with_mpi4py, MPI.COMM_WORLD, start, decay)


PROGRAM = Program(prepare, (12, 96), "cells a side", [with_collectives], [with_mpi4py])
