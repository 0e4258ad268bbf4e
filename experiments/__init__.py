"""What users run: commands, sweeps, run folders and benchmarks."""
