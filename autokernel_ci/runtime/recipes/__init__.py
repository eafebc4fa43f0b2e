"""Carries out a recipe: compiles parts of a model, replays CUDA graphs, and lends `generate` its caches."""
