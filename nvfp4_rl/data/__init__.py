"""Rows, chat templates and pretraining corpora."""
