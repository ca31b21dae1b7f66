"""Reasoning parsers, tool parsers and the grammars of tool calls. They work on text alone."""
