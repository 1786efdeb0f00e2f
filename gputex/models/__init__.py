"""Recipes, the estimators that take images, and model files."""
