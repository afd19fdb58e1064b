"""Hedge."""
