"""Bulk collectives: the ways to move and reduce a buffer once the ranks have agreed."""
