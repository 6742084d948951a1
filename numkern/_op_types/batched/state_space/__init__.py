"""How the ops on state-space models are declared."""
