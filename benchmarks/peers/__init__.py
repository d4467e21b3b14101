"""The peers' side of each row, at their own defaults. It runs in their environment."""
