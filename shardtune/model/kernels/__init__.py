"""Attention and recurrent layers over trees; faster linear layers, experts and the loss."""
