"""Conversations, reasoning and tool calls, for both protocols."""
