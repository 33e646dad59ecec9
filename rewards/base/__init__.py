"""What all three packages need: errors, secrets and loading users' code. Imports none of them."""
