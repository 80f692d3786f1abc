"""`pytest -p standin.plugin` runs a session on the stand-in."""

import standin

standin.install()
