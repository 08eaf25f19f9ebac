"""One run as many Slurm jobs."""
