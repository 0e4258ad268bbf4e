"""Other people's cloners, each run outside this process."""
