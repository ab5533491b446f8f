"""`sparge-bench`, and the benchmark of the speed targets. Only the commands are public."""
