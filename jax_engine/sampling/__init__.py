"""Logits processors and the draw."""
