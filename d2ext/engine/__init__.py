"""Teacher-student training."""
