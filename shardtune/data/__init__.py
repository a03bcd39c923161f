"""From records to labelled tokens, steps and trees."""
