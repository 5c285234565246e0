"""What a circuit's neurons compute, and whether waves or lookup tables account for them."""
