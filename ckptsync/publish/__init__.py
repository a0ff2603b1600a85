"""`export`: from a stored checkpoint to a model that a stranger can load."""
