"""`LLM` and `AsyncLLM`."""
