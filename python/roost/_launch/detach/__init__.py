"""Lets a job outlive its controller, and another one take it over."""
