"""The circuit that adds: from the operands, through heads and groups of neurons, to the answer's digits."""
