"""Kernels: arrays in, arrays out, with a reference and one implementation per back end."""
