"""The kinds of file that tensors come in."""
