"""`Budget` and `Within` on the host and on a GPU."""
