"""Compiles programs and runs them on a mesh."""
