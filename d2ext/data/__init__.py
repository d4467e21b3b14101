"""From labeled scenes to training batches."""
