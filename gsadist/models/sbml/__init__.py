"""SBML files."""
