"""Plots, the HTML report, and how results display in a notebook."""
