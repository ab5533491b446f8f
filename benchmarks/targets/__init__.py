"""`python -m benchmarks.targets`: each speed target beside what this machine reaches.

Inputs are random bfloat16 with batch 1 and 16 heads. A random map keeps each block independently.
"""
