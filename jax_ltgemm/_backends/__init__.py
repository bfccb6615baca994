"""The ways to run a product on one device, and the choice among them."""
