"""Holds what every operator shares: how it is registered and launched, and which of stock's calls it takes."""
