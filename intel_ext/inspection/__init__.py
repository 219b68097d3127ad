"""Looking at a model without changing it: what it holds, calls that leave no trace, and reports."""
