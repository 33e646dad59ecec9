"""Samplers of token ids, behind one interface."""
