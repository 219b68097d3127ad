"""The Python side of the ops in csrc/ops."""
