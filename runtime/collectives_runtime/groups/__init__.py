"""A group on one rank: how it is made, and how its calls become plans."""
