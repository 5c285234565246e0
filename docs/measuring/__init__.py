"""What the results page runs, and how each of its rows is read from those runs."""
