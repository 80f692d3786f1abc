"""The checks that `pytest tests/gpu -m gpu` makes of real GPUs. `test_hardware.py` says which job runs which.

on_*.py      The checks. Each takes `comm`, and a `kit` that hides the array library and the machine.
kits.py      Those kits: torch and CuPy on a GPU, and for CI, CuPy on the stand-in and torch on the CPU.
plugin.py    What a rank's pytest needs to run the checks.
runner.py    Starts the ranks, and gives each check's outcome.
machine.py   What this machine has.
"""
