"""Ragged paged attention: many sequences, each with any number of new tokens, in one call."""
