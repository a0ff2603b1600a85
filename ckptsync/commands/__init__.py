"""What each command does, one to a file. `api.py` turns arguments into settings and calls these."""
