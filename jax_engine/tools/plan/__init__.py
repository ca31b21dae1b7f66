"""Answers whether a model fits some hardware, and how fast it could be, from config.json alone."""
