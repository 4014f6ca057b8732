"""The commands of `python -m aa_kernels`."""
