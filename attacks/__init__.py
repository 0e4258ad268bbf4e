"""Protections: the descent loop, its losses, update rules and decoys."""
