"""Network parts that both projects use."""
