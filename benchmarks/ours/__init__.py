"""d2ext's side of each row, by the paths that its commands take."""
