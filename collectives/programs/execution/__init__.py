"""Running a schedule on one rank of a group."""
