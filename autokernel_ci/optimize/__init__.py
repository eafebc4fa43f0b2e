"""The scheduler, the experiment loop and the night that ties them together."""
