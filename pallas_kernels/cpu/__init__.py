"""The C++ library of XLA custom calls behind the CPU kernels."""
