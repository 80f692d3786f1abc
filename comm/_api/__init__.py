"""Everything that `comm` offers to `collectives`, which imports from nowhere else in it.

There are several modules, so that a program loads only the layers that it uses.
"""
