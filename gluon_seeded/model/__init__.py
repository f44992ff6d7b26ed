"""What a user does to a whole net: convert it, save it, copy it, average it and sum it up."""
