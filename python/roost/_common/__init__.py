"""What all other packages may use. It imports none of them."""
