"""Reports, plots and the text of pull requests."""

from autokernel_ci.reporting.documents import pull_request_text, report_files

__all__ = ["pull_request_text", "report_files"]
