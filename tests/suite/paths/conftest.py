"""Tests of which path a call takes. Threads have only one, so these are collected only on real ranks."""

from support.paths import on_real_ranks


def pytest_ignore_collect(config):
    return None if on_real_ranks(config) else True
