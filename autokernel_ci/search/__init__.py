"""The search for a faster kernel at a site: the scheduler, the experiment loop and the agents."""
