"""Observations, their likelihood, and the samplers."""
