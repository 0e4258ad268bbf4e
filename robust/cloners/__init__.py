"""Voice cloners."""
