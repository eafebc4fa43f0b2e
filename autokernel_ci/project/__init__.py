"""The user's repository: config, workloads, git and stored formats."""
