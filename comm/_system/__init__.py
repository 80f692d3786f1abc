"""What the machine and its launcher say: ranks, cores, GPUs and the links between them."""
