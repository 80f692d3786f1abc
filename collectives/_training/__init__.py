"""Data-parallel training. Only the modules that handle gradients import torch."""
