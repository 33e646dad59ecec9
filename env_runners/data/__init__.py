"""Datasets: any source in, validated rows out."""
