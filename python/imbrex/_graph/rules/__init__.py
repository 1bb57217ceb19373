"""Finds patterns in a graph of Dynamo's, and replaces them with calls of fused operators."""
