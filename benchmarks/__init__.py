"""Times aa_kernels against PyTorch and other libraries. Run `python -m benchmarks --help`."""
