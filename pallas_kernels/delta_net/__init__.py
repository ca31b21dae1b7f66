"""Gated DeltaNet: linear attention with a recurrent state for each sequence."""
