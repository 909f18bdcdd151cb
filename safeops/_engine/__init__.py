"""What all operators share: from a definition to an autograd Function on three paths."""
