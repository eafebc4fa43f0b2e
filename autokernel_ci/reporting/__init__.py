"""Reports, plots and the text of pull requests."""
