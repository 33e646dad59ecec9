"""Datasets: any source in, validated rows and numbered tasks out. Imports no other folder here."""
