"""Records turned into labelled tokens, and the stores that hold them."""
