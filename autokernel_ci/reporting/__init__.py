"""Reports, plots, the dashboard and the text of pull requests."""
