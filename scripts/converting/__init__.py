"""The parts of scripts/convert.py."""
