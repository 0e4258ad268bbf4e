"""Differentiable speaker encoders."""
