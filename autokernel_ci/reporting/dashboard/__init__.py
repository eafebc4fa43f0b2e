"""The dashboard: one HTML file, with no script and no request to anywhere."""

from autokernel_ci.reporting.dashboard.page import GENERATOR, dashboard_page

__all__ = ["GENERATOR", "dashboard_page"]
