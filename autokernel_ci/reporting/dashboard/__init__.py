"""The dashboard: one HTML file, with no script and no request to anywhere."""
