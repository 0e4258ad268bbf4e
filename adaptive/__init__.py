"""Protection that looks through a purifier."""
