"""An agent's process, its HTTP endpoint and its token paths. Imports what `episodes` may."""
