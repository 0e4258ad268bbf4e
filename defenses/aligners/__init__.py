"""Forced aligners, which say when each phone is spoken."""
