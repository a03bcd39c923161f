"""Other trainers' names for our options."""
