"""Live in someone's training loop: hooks, checks, the record of a step, skipping and ranks."""
