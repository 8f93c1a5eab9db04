"""The default learner of tables, and the base models that it stacks."""
