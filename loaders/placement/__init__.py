"""Puts weights on devices, and changes them there."""
