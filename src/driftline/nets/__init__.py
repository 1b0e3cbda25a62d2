"""Networks, and the conventions in which they predict."""
