"""Purifiers: what an impostor runs to wash a protection out."""
