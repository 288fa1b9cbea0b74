"""How a decomposition is registered, and the helpers that it is written with."""
