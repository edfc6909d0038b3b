"""Seeing inside a model: counting, drawing, profiling and comparing."""
