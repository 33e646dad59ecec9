"""Moves weights between processes and devices. Imports nothing else of Cohort's."""
