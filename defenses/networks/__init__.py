"""The networks inside PhonePuRe."""
