"""Feedback for a kernel's author. No verdict rests on it."""
