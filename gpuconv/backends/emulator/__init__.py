"""Runs the real kernel source on the CPU, checking every access. It says nothing about time."""
