"""Whether a save may be sent: it must be complete, and then stay unchanged."""
