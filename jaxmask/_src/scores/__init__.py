"""How a product of a query and a key becomes a weight, apart from the mask."""
