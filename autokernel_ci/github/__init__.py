"""Takes a night's results to git and GitHub.

`delivery` is the entry point. It commits improvements through `branches`, unbindings and baselines through
`maintenance`, and experiments to the `data_branch`. `publisher` then decides what to push, open and close,
from the state of GitHub that `origin` reads. `carried_recipes` keeps kernels in agreement with their recipe's
pull request. `pull_status` gives a night that state before it starts.
"""
