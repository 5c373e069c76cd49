"""A backend whose engine lives elsewhere. `host/` is the far side, and only `http.py` knows how messages travel."""
