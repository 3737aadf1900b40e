"""The node that every tree is made of, and the walks with which each operation on it is written once."""
