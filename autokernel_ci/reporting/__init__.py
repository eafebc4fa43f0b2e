"""Reports, plots, the dashboard and the text of pull requests."""

from autokernel_ci.reporting.documents import pull_request_text, report_files
from autokernel_ci.reporting.night import night_summary

__all__ = ["night_summary", "pull_request_text", "report_files"]
