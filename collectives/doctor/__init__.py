"""A diagnosis of this machine's set-up, with a remedy for each problem."""
