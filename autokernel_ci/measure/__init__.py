"""The step timer, its statistics, and the state of the card."""
