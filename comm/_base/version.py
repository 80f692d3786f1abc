"""The package's version. setup.cfg reads it here, since `importlib.metadata` is slow to import."""

VERSION = "0.1.0"
