"""Tests of which path a call takes. Threads have only one, so these are collected only on real ranks."""


def pytest_ignore_collect(config):
    return None if config.getoption("--with-mpi") else True
