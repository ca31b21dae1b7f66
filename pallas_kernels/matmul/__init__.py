"""Matmuls of activations with one layer of a stack of weights."""
