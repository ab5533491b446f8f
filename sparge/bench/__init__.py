"""`sparge-bench`. Only the command is public, not these modules."""
