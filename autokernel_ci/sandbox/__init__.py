"""The isolated process in which all untrusted code runs."""
