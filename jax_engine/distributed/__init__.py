"""One engine on several hosts. Rank 0 leads, and the others run the programs that it names."""
