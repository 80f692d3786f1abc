"""Ordered bytes between two ranks."""
