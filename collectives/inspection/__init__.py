"""`collectives inspect`: from the ranks' records to who keeps whom waiting, and where."""
