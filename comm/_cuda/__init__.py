"""Device buffers and streams. These modules import CuPy, so only GPU code loads them."""
