"""Tools that find the line that made a NaN."""
