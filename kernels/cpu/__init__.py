"""Numba kernels in which every result has one summation order, whatever the batch and the number of threads."""
