"""How a run is shown to people: its status on this machine, and its card on the Hub."""
