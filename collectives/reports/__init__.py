"""Pages, plots and comparisons made from benchmark results."""
