"""Matrix products and convolutions, and the layers that are lowered to them."""
