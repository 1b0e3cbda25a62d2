"""Users' tables and arrays, to and from tensors."""
