"""Exact and trained models, behind one interface."""
