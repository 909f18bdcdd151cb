"""Go from evidence to a cause and advice."""
