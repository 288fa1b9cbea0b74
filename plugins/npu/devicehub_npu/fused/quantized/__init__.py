"""Small integers in the place of floats: making them, and computing with them."""
